// The first product of attend.cu, and the softmax. A warp multiplies a quarter of the columns of half a tile's keys.
#pragma once
#include "portable/attend_ring.cuh"

constexpr int GROUPS = KEYS / 32;  // of 16 keys, in half a tile
constexpr int STEPS = 8 / SPANS;   // of 16 columns, in a span

// A lane's are those of keys 2g and 2g + 1 of each group, and heads 2t and 2t + 1 of each octet.
using Logits = float[GROUPS][OCTETS][4];
using QueryStep = u32[OCTETS][2];

INLINE int own_quarter() { return warp_number() % QUARTERS; }
INLINE int first_key_pair() { return warp_number() / QUARTERS * (KEY_PAIRS / 2); }

// V4's last 64 values are bf16.
INLINE bool is_e4m3(int span) { return FP8 && (!V4 || span != QUARTERS * SPANS - 1); }

#if FP8
INLINE float scale_of(const uint4& scales, int span) {
  return __uint_as_float(V4 ? ((const u8*)&scales)[span] << 23 : ((const u32*)&scales)[span]);
}
#endif

// 32 bytes of a group's keys. The registers are the first 16 of the even keys and of the odd ones, then the rest.
INLINE void load_keys(u32 (&keys)[4], const Stage& stage, int line, int group, int block) {
  const int lane = lane_number(), key = 2 * (first_key_pair() + lane % 8) + lane / 8 % 2;
  load_fragments(keys, stage.address(line, key, lane / 16, 2 * block, group));
}

INLINE void add_bf16_logits(Logits& logits, const QueryStep& query, const Stage& stage, int line, int block) {
#pragma unroll
  for (int group = 0; group < GROUPS; ++group) {
    u32 keys[4];
    load_keys(keys, stage, line, group, block);
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) mma_bf16(logits[group][octet], keys, query[octet][0], query[octet][1]);
  }
}

// Where this lane's heads have a warp's 128 columns, in two runs of 64, and a third run for its part of the tail.
struct QuerySource {
  const u32* runs[OCTETS][3];

  INLINE QuerySource(const Work& work) {
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      const int head = min((int)lane_number() / 4 + 8 * octet, work.heads - 1), quarter = own_quarter();
      const u32 *slice = (const u32*)work.query(head) + 64 * quarter, *tail = (const u32*)work.query_tail(head);
      runs[octet][0] = slice;
      runs[octet][1] = HEAD_DIM == VALUE_DIM && quarter == QUARTERS - 1 ? tail : slice + 32;
      runs[octet][2] = tail + 8 * quarter;
    }
  }

  INLINE void warm() const {
#pragma unroll
    for (const auto& run : runs) prefetch(threadIdx.x % 4 == 0 ? run[0] : threadIdx.x % 4 == 1 ? run[1] : run[2]);
  }

  // A lane gets four adjacent e4m3 values of a key, so it takes the same four columns.
  INLINE void load(QueryStep& query, int step, bool e4m3) const {
    const int t = threadIdx.x % 4;
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      const u32* source = runs[octet][step / 4] + step % 4 * 8;
      const uint2 pairs = e4m3 ? ((const uint2*)source)[t] : uint2{source[t], source[t + 4]};
      query[octet][0] = pairs.x, query[octet][1] = pairs.y;
    }
  }
};

// The query's columns of one span.
struct QuerySpan {
  int span;
  QueryStep steps[STEPS];
  float unscale[OCTETS][2] = {};

  INLINE void load(const QuerySource& source, int place) {
    span = own_quarter() * SPANS + place;
#pragma unroll
    for (int step = 0; step < STEPS; ++step) source.load(steps[step], STEPS * place + step, is_e4m3(span));
  }

  INLINE void convert() {
    if (!is_e4m3(span)) return;
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      QueryRange range;
#pragma unroll
      for (int i = 0; i < 2 * STEPS; ++i) range.include(steps[i / 2][octet][i % 2]);
      range.largest = quad_max(range.largest);
#pragma unroll
      for (int i = 0; i < 2 * STEPS; ++i) steps[i / 2][octet][i % 2] = range.to_f16(steps[i / 2][octet][i % 2]);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        unscale[octet][i] = __shfl_sync(ALL_LANES, range.unscale() * E4M3_UNIT, threadIdx.x % 4 * 8 + 4 * i);
    }
  }

  INLINE void add_logits(Logits& logits, const Stage& stage) const {
#if FP8
    if (is_e4m3(span)) return add_e4m3_logits(logits, stage);
#endif
#pragma unroll
    for (int step = 0; step < STEPS; ++step)
      add_bf16_logits(logits, steps[step], stage, V4 ? LATENT_LINES : 2 * span + step / 4, step % 4);
  }

#if FP8
  INLINE void add_e4m3_logits(Logits& logits, const Stage& stage) const {
    Logits products = {};
    LostNans nans;
#pragma unroll
    for (int i = 0; i < STEPS / 2 * GROUPS; ++i) {
      const int block = i / GROUPS, group = i % GROUPS;
      u32 bytes[4];
      load_keys(bytes, stage, span / SPANS, group, span % SPANS * 2 + block);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint2 even = e4m3_to_f16(bytes[2 * half]), odd = e4m3_to_f16(bytes[2 * half + 1]);
        const QueryStep& query = steps[2 * block + half];
#pragma unroll
        for (int octet = 0; octet < OCTETS; ++octet)
          mma_f16(products[group][octet], {even.x, odd.x, even.y, odd.y}, query[octet][0], query[octet][1]);
        nans.include(bytes[2 * half]), nans.include(bytes[2 * half + 1]);
      }
    }
    const bool poisoned = SM < 89 && __any_sync(ALL_LANES, nans.any());  // one such key makes the whole result NaN
#pragma unroll
    for (int i = 0; i < 2 * GROUPS; ++i) {
      const int group = i / 2, odd = i % 2, key = 2 * (first_key_pair() + 8 * group + lane_number() / 4) + odd;
      const float scale = poisoned ? not_a_number() : scale_of(stage.scales(key), span);
#pragma unroll
      for (int j = 0; j < 2 * OCTETS; ++j)
        logits[group][j / 2][2 * odd + j % 2] +=
            products[group][j / 2][2 * odd + j % 2] * (scale * unscale[j / 2][j % 2]);
    }
  }
#endif
};

struct Query {
  QuerySpan spans[SPANS];
  QueryStep rope;  // a quarter of it, where it is no part of the values

  INLINE Query(const QuerySource& source) {
#pragma unroll
    for (int i = 0; i < SPANS; ++i) spans[i].load(source, i);
    if (HEAD_DIM > VALUE_DIM) source.load(rope, 8, false);
#pragma unroll
    for (QuerySpan& span : spans) span.convert();
  }

  INLINE void add_logits(Logits& logits, const Stage& stage) const {
    if (HEAD_DIM > VALUE_DIM) add_bf16_logits(logits, rope, stage, LATENT_LINES, own_quarter());
#pragma unroll
    for (const QuerySpan& span : spans) span.add_logits(logits, stage);
  }
};

INLINE void publish_logits(const Logits& logits, Shared& shared) {
#pragma unroll
  for (int i = 0; i < GROUPS * OCTETS; ++i) {
    const int group = i / OCTETS, octet = i % OCTETS;
    const float* own = logits[group][octet];
    shared.logits(own_quarter(), 4 * octet + threadIdx.x % 4, first_key_pair() + 8 * group + lane_number() / 4) =
        float4{own[0], own[1], own[2], own[3]};
  }
}

// Those of a tile's keys 2l and 2l + 1, in lane l.
struct KeyScales {
  uint4 of_key[2];

  INLINE KeyScales(const Stage& stage) {
#if FP8
    of_key[0] = stage.scales(2 * lane_number()), of_key[1] = stage.scales(2 * lane_number() + 1);
#endif
  }
};

INLINE float warp_max(float x) {
  const auto flip = [](int bits) { return bits ^ (bits >> 31 & 0x7fffffff); };
  return __int_as_float(flip(__reduce_max_sync(ALL_LANES, flip(__float_as_int(x)))));
}

// Of the pair of heads that has this warp's number. A lane takes two keys of a tile.
struct PairSoftmax {
  RunningSoftmax of_head[2];

  INLINE void publish_weights(Shared& shared, const KeyScales& key_scales, u32 valid, float scale_log2) {
    const int pair = warp_number(), lane = lane_number(), key_pair = lane % KEY_PAIRS;
    const auto of = [&](int quarter) { return shared.logits(quarter, pair, key_pair); };
    const float4 a = of(0), b = of(1), c = of(2), d = of(3);
    float logits[2][2] = {{a.x + b.x + (c.x + d.x), a.y + b.y + (c.y + d.y)},
                          {a.z + b.z + (c.z + d.z), a.w + b.w + (c.w + d.w)}};
    float shrinks[2] = {1, 1}, gains[2][FP8 ? QUARTERS * SPANS : 1] = {{1}, {1}};
#pragma unroll
    for (int key = 0; key < 2; ++key) {
#if FP8
      const uint4 scales = key_scales.of_key[key];
      float largest = 0;
#pragma unroll
      for (int span = 0; span < QUARTERS * SPANS - V4; ++span) largest = fmaxf(largest, fabsf(scale_of(scales, span)));
      const KeyRange range(largest);
      shrinks[key] = range.shrink();
#pragma unroll
      for (int span = 0; span < QUARTERS * SPANS; ++span)
        gains[key][span] = is_e4m3(span) ? scale_of(scales, span) * (shrinks[key] * WEIGHT_GAIN) : shrinks[key];
#pragma unroll
      for (float& logit : logits[key]) logit = __fmaf_rn(logit, scale_log2, range.exponent);
#endif
      if (!(valid >> key & 1)) logits[key][0] = logits[key][1] = minus_infinity();
    }
    if (FP8) scale_log2 = 1;
    float decays[2];
    __syncwarp();
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      RunningSoftmax& softmax = of_head[head];
      const u32 offset = Shared::weights_offset(2 * pair, lane / 4) + lane % 4 * 4 ^ head * Shared::NEXT_HEAD;
      decays[head] = softmax.raise(warp_max(fmaxf(logits[0][head], logits[1][head])), scale_log2);
      const float even = softmax.weigh(logits[0][head], scale_log2, shrinks[0]);
      const float odd = softmax.weigh(logits[1][head], scale_log2, shrinks[1]);
#pragma unroll
      for (int span = 0; span < (FP8 ? QUARTERS * SPANS : 1); ++span) {
        const float low = even * gains[0][span], high = odd * gains[1][span];
        *(u32*)(shared.weights(span) + offset) = is_e4m3(span) ? pack_f16(low, high) : pack_bf16(low, high);
      }
    }
    if (lane == 0) shared.decays[pair] = {decays[0], decays[1]};
  }

  // Even lanes end up with the first head, and odd ones with the second.
  INLINE void publish_norms(Shared& shared, float sink) const {
    const bool odd = threadIdx.x % 2;
    float total = odd ? of_head[1].total : of_head[0].total, lse_log2;
    total += __shfl_xor_sync(ALL_LANES, odd ? of_head[0].total : of_head[1].total, 1);
#pragma unroll
    for (int distance = 2; distance < 32; distance *= 2) total += __shfl_xor_sync(ALL_LANES, total, distance);
    const float norm = finish_softmax(odd ? of_head[1].top : of_head[0].top, total, sink, lse_log2);
    if (lane_number() < 2) shared.norms[finished_head()] = norm, shared.lses_log2[finished_head()] = lse_log2;
  }

  static INLINE int finished_head() { return 2 * warp_number() + threadIdx.x % 2; }
};
