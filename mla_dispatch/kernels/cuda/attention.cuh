// What the attention kernels share: their arguments, the cache's rows, and the merge of a split row.
// The build defines FP8, ROPE (0 or 1), PAGE_SIZE, ROW_BYTES, ROPE_OFFSET and SHARED_BYTES.
#pragma once
#include "ptx.cuh"

constexpr int LATENT = 512;
constexpr int ROPE_DIM = ROPE ? 64 : 0;
constexpr int HEAD_DIM = LATENT + ROPE_DIM;
constexpr int USED_BYTES = ROPE_OFFSET + 2 * ROPE_DIM;
constexpr float LN_2 = 0.6931471805599453f;
constexpr float NO_LOGIT = -3e38f;  // finite, so that a masked logit minus the running maximum is never NaN

INLINE float power_of_two(int biased_exponent) { return __uint_as_float(biased_exponent << 23); }

// Converts values to fp16, with the largest of them moved to 2^14 by a power of two.
struct F16Range {
  float largest = 0;

  INLINE void include(float a, float b) { largest = fmaxf(largest, fmaxf(fabsf(a), fabsf(b))); }
  INLINE int exponent() const { return max((int)(__float_as_uint(largest) >> 23) - 14, 1); }
  INLINE float unscale() const { return power_of_two(exponent()); }

  INLINE u32 pack(float low, float high) const {
    const float gain = power_of_two(254 - exponent());
    return pack_f16(low * gain, high * gain);
  }
};

struct Arguments {
  const u8* kv;
  const u8* q;
  const int* slots;
  u8* out;
  float* lse;  // may be null
  i64 page_stride;
  u32 num_slots;
  int heads;
  int topk;
  int splits;  // the cluster's size
  float scale_log2;

  INLINE bool holds(int slot) const { return (u32)slot < num_slots; }

  INLINE const u8* row(int slot) const {
    const u32 safe = holds(slot) ? slot : 0;
    return kv + (safe / PAGE_SIZE) * page_stride + (safe % PAGE_SIZE) * ROW_BYTES;
  }
};

// One block's work: up to HEADS heads of one token, over every `splits`-th tile of KEYS slots.
// Dealing tiles out in turn keeps the blocks even when a short row ends in -1.
template <int HEADS, int KEYS>
struct Share {
  static constexpr int PITCH = LATENT + 8;  // floats; the padding spreads heads over the banks

  // A block's result for its part of a split row. It reuses the memory of the key tiles.
  struct Partial {
    float rows[HEADS][PITCH];
    float2 summary[HEADS];  // the LSE in base 2, and the unit of the row once it is packed
  };

  const Arguments& args;
  int split, heads, tiles;
  i64 first_row;  // of q, out and lse
  const int* slots;

  INLINE Share(const Arguments& arguments) : args(arguments) {
    const u32 groups = (args.heads + HEADS - 1) / HEADS, cluster = blockIdx.x / args.splits;
    const i64 token = cluster / groups;
    const int first_head = cluster % groups * HEADS;
    split = blockIdx.x % args.splits;
    heads = min(HEADS, args.heads - first_head);
    tiles = ((args.topk + KEYS - 1) / KEYS - split + args.splits - 1) / args.splits;
    first_row = token * args.heads + first_head;
    slots = args.slots + token * args.topk;
  }

  INLINE int slot(int tile, int key) const {
    const int column = (tile * args.splits + split) * KEYS + key;
    return column < args.topk ? __ldg(slots + column) : -1;
  }

  INLINE const u8* query(int head) const { return args.q + (first_row + head) * (2 * HEAD_DIM); }
  INLINE u8* output(int head) const { return args.out + (first_row + head) * (2 * LATENT); }

  INLINE void store_lse(Partial& partial, int head, float lse_log2) const {
    if (args.splits > 1) partial.summary[head].x = lse_log2;
    else if (args.lse) args.lse[first_row + head] = lse_log2 * LN_2;
  }

  // The cluster's bandwidth bounds the merge, so rows cross it as fp16, which has three more bits than the output.
  template <int THREADS>
  INLINE void pack_rows(Partial& partial) const {
    const int lane = threadIdx.x % 32;
#pragma unroll 2
    for (int head = threadIdx.x / 32; head < heads; head += THREADS / 32) {
      float4 x[4];
      F16Range range;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        x[i] = ((const float4*)partial.rows[head])[32 * i + lane];
        range.include(x[i].x, x[i].y), range.include(x[i].z, x[i].w);
      }
      range.largest = __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(range.largest)));
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i)
        ((float2*)partial.rows[head])[32 * i + lane] = {__uint_as_float(range.pack(x[i].x, x[i].y)),
                                                        __uint_as_float(range.pack(x[i].z, x[i].w))};
      if (lane == 0) partial.summary[head].y = range.unscale();
    }
  }

  // For every thread of the cluster, once it has stored its part of `partial`. Block h % splits merges head h,
  // 128 threads a head. Parts are added in a fixed order, so the result repeats.
  template <int THREADS>
  INLINE void merge(Partial& partial) const {
    constexpr int IN_FLIGHT = 8;
    const int column = threadIdx.x % 128 * 4, splits = args.splits, head_step = THREADS / 128 * splits;
    int head = split + threadIdx.x / 128 * splits, part = 0;
    float top = NO_LOGIT, total = 0;
    float4 sum = {};
    __syncthreads();
    pack_rows<THREADS>(partial);
    cluster_sync();
    while (head < heads) {
      uint2 rows[IN_FLIGHT];
      float2 summaries[IN_FLIGHT];
#pragma unroll
      for (int i = 0, h = head, p = part; i < IN_FLIGHT; ++i) {
        if (h < heads) rows[i] = peer_load((const uint2*)partial.rows[h] + column / 4, p);
        if (h < heads) summaries[i] = peer_load(&partial.summary[h], p);
        if (++p == splits) p = 0, h += head_step;
      }
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) {
        if (head >= heads) break;
        const float2 low = unpack_f16(rows[i].x), high = unpack_f16(rows[i].y);
        const float lse = summaries[i].x, raised = fmaxf(top, lse);
        const float old = fast_exp2(top - raised), weight = fast_exp2(lse - raised), gain = weight * summaries[i].y;
        sum = {old * sum.x + gain * low.x, old * sum.y + gain * low.y, old * sum.z + gain * high.x,
               old * sum.w + gain * high.y};
        total = old * total + weight, top = raised;
        if (++part < splits) continue;
        const float norm = total == 0 ? 0 : __fdividef(1, total);
        *(uint2*)(output(head) + 2 * column) = {pack_bf16(sum.x * norm, sum.y * norm),
                                                pack_bf16(sum.z * norm, sum.w * norm)};
        if (args.lse && column == 0) args.lse[first_row + head] = (top + __log2f(total)) * LN_2;
        part = 0, head += head_step, top = NO_LOGIT, total = 0, sum = {};
      }
    }
    cluster_leave();
  }
};

// The online softmax of one head, in base 2, as one of the lanes that hold its logits sees it.
struct RunningSoftmax {
  // The maximum moves only when it is passed by this much, so accumulators are seldom rescaled.
  static constexpr float SLACK = 4;

  float top = NO_LOGIT, total = 0;

  // Takes a tile's largest logit. Returns the factor for what was accumulated before.
  INLINE float raise(float best, float scale_log2) {
    best = __fmul_rn(best, scale_log2);
    if (!(best > top + SLACK)) return 1;
    const float decay = fast_exp2(top - best);
    top = best, total *= decay;
    return decay;
  }

  // At most 2^SLACK. The product is not fused: rounded as in `raise`, the largest logit cancels however large it is.
  INLINE float weigh(float logit, float scale_log2) {
    const float weight = fast_exp2(__fmul_rn(logit, scale_log2) - top);
    total += weight;
    return weight;
  }

  // Both steps, for a head that lies along a quad.
  template <int TILES>
  INLINE float update(float (&logits)[TILES][4], int half, float scale_log2) {
    float best = minus_infinity();
#pragma unroll
    for (int i = 0; i < TILES; ++i) best = fmaxf(best, fmaxf(logits[i][2 * half], logits[i][2 * half + 1]));
    const float decay = raise(quad_max(best), scale_log2);
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) {
      float& value = logits[i / 2][2 * half + i % 2];
      value = weigh(value, scale_log2);
    }
    return decay;
  }

  // Takes the sum of `total` over the head's lanes. Returns the factor that normalizes the accumulators.
  INLINE float finish(float sum, float& lse_log2) const {
    lse_log2 = top + __log2f(sum);
    return sum == 0 ? 0 : __fdividef(1, sum);
  }
};

// Bit k of `valid` stands for key k of the tile.
template <int TILES, typename Mask>
INLINE void mask_logits(float (&logits)[TILES][4], Mask valid, int lane) {
  if (valid == ~Mask(0)) return;
  valid >>= lane % 4 * 2;
#pragma unroll
  for (int i = 0; i < 4 * TILES; ++i)
    if (!(valid >> (i / 4 * 8 + i % 2) & 1)) logits[i / 4][i % 4] = minus_infinity();
}

// Fragments hold a quad's first head in elements 0 and 1, and the head 8 below it in 2 and 3.
template <int TILES>
INLINE void rescale(float (&sums)[TILES][4], float first, float second) {
  if (!__any_sync(ALL_LANES, first != 1 || second != 1)) return;
#pragma unroll
  for (int i = 0; i < 4 * TILES; ++i) sums[i / 4][i % 4] *= i % 4 < 2 ? first : second;
}
