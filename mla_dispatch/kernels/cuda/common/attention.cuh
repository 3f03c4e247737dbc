// What the attention kernels share: their arguments, their shares of the work, and the softmax.
// The build defines FP8, ROPE (0 or 1), PAGE_SIZE, ROW_BYTES, ROPE_OFFSET and SHARED_BYTES.
#pragma once
#include "common/parts.cuh"

constexpr int ROPE_DIM = ROPE ? 64 : 0;
constexpr int HEAD_DIM = LATENT + ROPE_DIM;
constexpr int USED_BYTES = ROPE_OFFSET + 2 * ROPE_DIM;

// Converts values to fp16, with the largest of them moved to 2^14 by a power of two.
struct F16Range {
  float largest = 0;

  INLINE void include(float a, float b) { largest = fmaxf(largest, fmaxf(fabsf(a), fabsf(b))); }
  INLINE int exponent() const { return max((int)(__float_as_uint(largest) >> 23) - 14, 1); }
  INLINE float unscale() const { return power_of_two(exponent()); }
  INLINE float gain() const { return power_of_two(254 - exponent()); }
};

struct Arguments {
  const u8* kv;
  const u8* q;
  const int* slots;
  u8* out;     // the parts, if rows are split
  float* lse;  // their summaries, if rows are split; otherwise it may be null
  i64 page_stride;
  u32 num_slots;
  int heads;
  int topk;
  int splits;  // no more than a row has tiles
  int shares;
  float scale_log2;

  INLINE bool holds(int slot) const { return (u32)slot < num_slots; }

  // Lane l gives the slots of keys l and 32 + l. Bit k of the result: key k is in the cache.
  INLINE u64 held_keys(int low, int high) const {
    return __ballot_sync(ALL_LANES, holds(low)) | (u64)__ballot_sync(ALL_LANES, holds(high)) << 32;
  }

  INLINE const u8* row(int slot) const {
    const u32 safe = holds(slot) ? slot : 0;
    return kv + (safe / PAGE_SIZE) * page_stride + (safe % PAGE_SIZE) * ROW_BYTES;
  }
};

// A piece of the work: up to HEADS heads of one token, over every `splits`-th tile of KEYS slots.
// Dealing tiles out in turn keeps the shares even when a short row ends in -1.
template <int HEADS, int KEYS>
struct Share {
  const Arguments& args;
  u32 number;
  int split, heads, tiles;
  i64 first_row;  // of q, out and lse
  const int* slots;

  INLINE Share(const Arguments& arguments) : args(arguments) { take(blockIdx.x); }

  INLINE void take(u32 share) {
    number = share;
    const u32 groups = (args.heads + HEADS - 1) / HEADS, group = number / args.splits;
    const i64 token = group / groups;
    const int first_head = group % groups * HEADS;
    split = number % args.splits;
    heads = min(HEADS, args.heads - first_head);
    tiles = (u32)((args.topk + KEYS - 1) / KEYS - split + args.splits - 1) / args.splits;
    first_row = token * args.heads + first_head;
    slots = args.slots + token * args.topk;
  }

  // For a block that takes one share after another. Gives whether there was one more.
  INLINE bool advance() {
    if (number + gridDim.x >= args.shares) return false;
    take(number + gridDim.x);
    return true;
  }

  INLINE int column(int tile, int key) const { return (tile * args.splits + split) * KEYS + key; }
  INLINE int slot(int tile, int key) const { return column(tile, key) < args.topk ? slots[column(tile, key)] : -1; }

  INLINE bool is_part() const { return args.splits > 1; }
  INLINE i64 part(int head) const { return (first_row + head) * args.splits + split; }
  INLINE const u8* query(int head) const { return args.q + (first_row + head) * (2 * HEAD_DIM); }
  INLINE u8* output(int head) const { return args.out + part(head) * (2 * LATENT); }
  INLINE u32 pack(float low, float high) const { return is_part() ? pack_f16(low, high) : pack_bf16(low, high); }

  INLINE void summarize(int head, int quarter, Summary summary) const {
    if (head >= heads) return;
    if (is_part()) ((Summary*)args.lse)[part(head) * QUARTERS + quarter] = summary;
    else if (args.lse && quarter == 0) args.lse[first_row + head] = summary.lse_log2 * LN_2;
  }

  // For the head in `half` of a quad's fragments, which span whole quarters. `norm` normalizes the sums.
  // Stores the summaries, and returns the factor for the sums on their way to `output`.
  template <int TILES>
  INLINE float conclude(const float (&sums)[TILES][4], int half, int head, int quarter, float norm,
                        float lse_log2) const {
    F16Range range;
    if (is_part()) {
#pragma unroll
      for (int i = 0; i < TILES; ++i) range.include(sums[i][2 * half], sums[i][2 * half + 1]);
      range.largest = quad_max(range.largest);
    }
    if (threadIdx.x % 4 < TILES / 16) summarize(head, quarter + threadIdx.x % 4, {lse_log2, range.unscale() * norm});
    return is_part() ? range.gain() : norm;
  }
};

// The online softmax of one head, in base 2, as one of the lanes that hold its logits sees it.
struct RunningSoftmax {
  // The maximum moves only when it is passed by this much, so accumulators are seldom rescaled.
  static constexpr float SLACK = 4;

  float top = NO_LOGIT, total = 0;

  INLINE bool is_passed_by(float logit, float scale_log2) const { return __fmul_rn(logit, scale_log2) > top + SLACK; }

  // Takes a tile's largest logit. Returns the factor for what was accumulated before.
  INLINE float raise(float best, float scale_log2) {
    if (!is_passed_by(best, scale_log2)) return 1;
    best = __fmul_rn(best, scale_log2);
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

  // Also for a head that lies along a quad.
  INLINE float finish(float& lse_log2) const { return finish_softmax(top, quad_sum(total), lse_log2); }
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
