// Both products of attend.cu, over columns of one warp that share a scale.
#pragma once
#include "portable/attend_ring.cuh"

constexpr int SPANS = V4 ? 2 : 1, STEPS = 8 / SPANS;  // a step is 16 columns

using Logits = float[2 * GROUPS][4];

// What ldmatrix takes for 32 bytes of 16 keys. Its registers are the first 16 bytes of each eight keys, then the rest.
INLINE u32 block_address(const Stage& stage, int panel, int group, int block) {
  const int lane = threadIdx.x % 32;
  return shared_address(stage.panels) + panel * PANEL_BYTES + group * 16 * 128 +
         (swizzled(lane % 16, lane / 16) ^ 32 * block);
}

// Where this lane's heads have a warp's 128 columns, in two runs of 64, and a third run for its part of the tail.
struct QuerySource {
  const u32* runs[HALVES][3];

  INLINE QuerySource(const Work& work) {
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      const int head = min((int)threadIdx.x % 32 / 4 + 8 * half, work.heads - 1), warp = warp_in_team();
      const u32 *slice = (const u32*)work.query(head) + 64 * warp, *tail = (const u32*)work.query_tail(head);
      runs[half][0] = slice;
      runs[half][1] = HEAD_DIM == VALUE_DIM && warp == WARPS - 1 ? tail : slice + 32;
      runs[half][2] = tail + 8 * warp;
      prefetch(runs[half][0]), prefetch(runs[half][1]), prefetch(runs[half][2]);
    }
  }

  // One step, as an A fragment. A lane gets four adjacent e4m3 values of a key, so it takes the same four columns.
  INLINE void load(u32 (&fragment)[4], int step, bool e4m3) const {
    const int t = threadIdx.x % 4;
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      const u32* source = runs[half][step / 4] + step % 4 * 8;
      const uint2 pairs = e4m3 ? ((const uint2*)source)[t] : uint2{source[t], source[t + 4]};
      fragment[half] = pairs.x, fragment[half + 2] = pairs.y;
    }
  }
};

INLINE void add_bf16_logits(Logits& logits, const u32 (&query)[4], const Stage& stage, int panel, int block) {
#pragma unroll
  for (int group = 0; group < GROUPS; ++group) {
    u32 keys[4];
    load_fragments(keys, block_address(stage, panel, group, block));
#pragma unroll
    for (int i = 0; i < 2; ++i) mma_bf16(logits[2 * group + i], query, keys[i], keys[i + 2]);
  }
}

// What a span keeps of a tile, so that the stage can be filled again before the second product.
struct Values {
  u32 blocks[GROUPS][STEPS][4];  // e4m3 needs half of them
  float scales[4 * GROUPS];      // of the keys whose logits this lane holds; later, the factors for their weights
};

struct Span {
  int number;  // among the row's spans
  u32 query[STEPS][4] = {};
  float unscale[2] = {};
  // For e4m3, fragments 2i and 2i + 1 hold the even and the odd columns of step i.
  float sums[2 * STEPS][4] = {};

  // V4's last 64 values are bf16.
  INLINE bool is_e4m3() const { return FP8 && (!V4 || number != WARPS * SPANS - 1); }
  INLINE float unit() const { return is_e4m3() ? E4M3_UNIT / WEIGHT_GAIN : 1; }

  INLINE void load_query(const QuerySource& source, int place) {
    number = warp_in_team() * SPANS + place;
#pragma unroll
    for (int step = 0; step < STEPS; ++step) source.load(query[step], STEPS * place + step, is_e4m3());
  }

  INLINE void convert_query() {
    if (!is_e4m3()) return;
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      QueryRange range;
#pragma unroll
      for (int i = 0; i < 2 * STEPS; ++i) range.include(query[i / 2][half + i % 2 * 2]);
      range.largest = quad_max(range.largest);
      unscale[half] = range.unscale() * E4M3_UNIT;
#pragma unroll
      for (int i = 0; i < 2 * STEPS; ++i) query[i / 2][half + i % 2 * 2] = range.to_f16(query[i / 2][half + i % 2 * 2]);
    }
  }

  // Adds this span's part of the logits.
  INLINE void score(Logits& logits, Values& values, const Stage& stage) {
#if FP8
    if (is_e4m3()) return score_e4m3(logits, values, stage);
#endif
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const int panel = V4 ? LATENT_PANELS : 2 * number + step / 4;
      add_bf16_logits(logits, query[step], stage, panel, step % 4);
#pragma unroll
      for (int group = 0; group < GROUPS; ++group)
        load_transposed(values.blocks[group][step], block_address(stage, panel, group, step % 4));
    }
  }

#if FP8
  INLINE u32 scale_bits(const Stage& stage, int key) const {
    return V4 ? stage.scales[key][number] << 23 : ((const u32*)stage.scales[key])[number];
  }

  INLINE void score_e4m3(Logits& logits, Values& values, const Stage& stage) {
    const int lane = threadIdx.x % 32;
    Logits products = {};
    LostNans nans;
#pragma unroll
    for (int i = 0; i < STEPS / 2 * GROUPS; ++i) {
      const int block = i / GROUPS, group = i % GROUPS;
      const u32 address = block_address(stage, number / SPANS, group, number % SPANS * 2 + block);
      u32 bytes[4];
      load_fragments(bytes, address);
      load_transposed(values.blocks[group][block], address);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const uint2 keys = e4m3_to_f16(bytes[j]);
        mma_f16(products[2 * group + j % 2], query[2 * block + j / 2], keys.x, keys.y);
        nans.include(bytes[j]);
      }
    }
    const bool poisoned = SM < 89 && __any_sync(ALL_LANES, nans.any());  // one such key makes the whole result NaN
#pragma unroll
    for (int i = 0; i < 4 * GROUPS; ++i) {
      values.scales[i] = __uint_as_float(scale_bits(stage, i / 2 * 8 + lane % 4 * 2 + i % 2));
#pragma unroll
      for (int half = 0; half < HALVES; ++half) {
        const float gain = values.scales[i] * (poisoned ? not_a_number() : unscale[half]);
        logits[i / 2][2 * half + i % 2] += products[i / 2][2 * half + i % 2] * gain;
      }
    }
  }
#endif

  INLINE void add(const Logits& weights, const Values& values, const float (&decay)[2]) {
    rescale(sums, decay[0], HALVES > 1 ? decay[1] : 1);
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
      if (is_e4m3()) add_group<true>(weights, values, group);
      else add_group<false>(weights, values, group);
    }
  }

  template <bool E4M3>
  INLINE void add_group(const Logits& weights, const Values& values, int group) {
    u32 packed[4] = {};
#pragma unroll
    for (int i = 0; i < 2 * HALVES; ++i) {
      const int octet = 2 * group + i % 2, half = i / 2;
      const auto weight = [&](int j) {
        const int key = 2 * octet + j;
        return weights[octet][2 * half + j] * (FP8 ? values.scales[key] : 1);
      };
      packed[i % 2 * 2 + half] = E4M3 ? pack_f16(weight(0), weight(1)) : pack_bf16(weight(0), weight(1));
    }
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      if constexpr (E4M3) {
        const u32* bytes = values.blocks[group][step / 2] + step % 2 * 2;
        const uint2 low = values_to_f16(bytes[0]), high = values_to_f16(bytes[1]);
        mma_f16(sums[2 * step], packed, low.x, high.x);
        mma_f16(sums[2 * step + 1], packed, low.y, high.y);
      } else {
        const u32* pairs = values.blocks[group][step];
        mma_bf16(sums[2 * step], packed, pairs[0], pairs[1]);
        mma_bf16(sums[2 * step + 1], packed, pairs[2], pairs[3]);
      }
    }
  }
};
