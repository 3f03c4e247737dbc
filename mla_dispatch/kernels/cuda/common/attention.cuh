// What the attention kernels share: their arguments, their shares of the work, and the softmax.
// The build defines FP8, V4 (which is FP8 too), HEAD_DIM, ROW_BYTES, ROPE_OFFSET, WINDOW and SHARED_BYTES.
#pragma once
#include "common/parts.cuh"

// A key is LATENT columns in the cache's type, then RoPE in bf16. Its first VALUE_DIM columns are the value.
// Only V4's value reaches into RoPE: a bf16 row of that model is read as one that has none.
constexpr int LATENT = V4 ? 448 : VALUE_DIM, ROPE_DIM = HEAD_DIM - LATENT;
constexpr bool ROPE = ROPE_DIM > 0;
constexpr int USED_BYTES = ROPE_OFFSET + 2 * ROPE_DIM;
constexpr int FOOTER_BYTES = 8;  // V4's scales: a power of two's biased exponent for each 64 latent columns

// Converts values to fp16, with the largest of them moved to 2^14 by a power of two.
struct F16Range {
  float largest = 0;

  INLINE void include(float a, float b) { largest = fmaxf(largest, fmaxf(fabsf(a), fabsf(b))); }
  INLINE int exponent() const { return max((int)(__float_as_uint(largest) >> 23) - 14, 1); }
  INLINE float unscale() const { return power_of_two(exponent()); }
  INLINE float gain() const { return power_of_two(254 - exponent()); }
};

// For numbers below 2^31, by what the host's `divider` gives.
INLINE u32 divide(u32 number, u32 factor, u32 shift) { return __umulhi(2 * number, factor) >> shift; }

// In the order in which a block first needs them, since each 64 bytes are a wait. Strides are in bytes.
struct Arguments {
  int splits;  // no more than a row has tiles
  u32 splits_factor, splits_shift;
  u32 groups, groups_factor, groups_shift;  // of a token's heads
  int heads;
  int tiles, window_tiles;  // of a row, and those of them, the first, that are the window's
  int width;                // of the list of slots
  const int* slots;

  const u8* kv;
  i64 page_stride;
  u32 num_slots, page_size, page_factor, page_shift;

  const u8 *q, *q_tail;  // the tail is a query's last 64 columns
  i64 q_token_stride, q_head_stride, tail_token_stride, tail_head_stride;
  const float* sink;  // may be null, and is if rows are split
  u8* out;            // the parts, if rows are split
  float* lse;         // their summaries, if rows are split; otherwise it may be null
  int shares;
  float scale_log2;
  const int* gate;  // may be null. Where it holds 0, the wide kernels leave the work to another launch

  // Read only if WINDOW.
  int window_width;
  const int* window_slots;
  const u8* window_kv;
  i64 window_page_stride;
  u32 window_num_slots, window_page_size, window_page_factor, window_page_shift;
};

// One of the two caches. A slot outside it is given the addresses of slot 0.
struct Pool {
  const Arguments& args;
  bool is_window;

  INLINE bool holds(int slot) const { return (u32)slot < (is_window ? args.window_num_slots : args.num_slots); }

  // Lane l gives the slots of keys l and 32 + l. Bit k of the result: key k is in the cache.
  INLINE u64 held_keys(int low, int high) const {
    return __ballot_sync(ALL_LANES, holds(low)) | (u64)__ballot_sync(ALL_LANES, holds(high)) << 32;
  }

  INLINE u32 place_in_page(int slot) const { return safe(slot) - page(slot) * page_size(); }
  INLINE const u8* row(int slot) const { return page_start(slot) + (u64)place_in_page(slot) * ROW_BYTES; }

  INLINE const u8* footer(int slot) const {
    return page_start(slot) + (u64)page_size() * ROW_BYTES + (u64)place_in_page(slot) * FOOTER_BYTES;
  }

 private:
  INLINE u32 safe(int slot) const { return holds(slot) ? slot : 0; }
  INLINE u32 page_size() const { return is_window ? args.window_page_size : args.page_size; }

  INLINE u32 page(int slot) const {
    return divide(safe(slot), is_window ? args.window_page_factor : args.page_factor,
                  is_window ? args.window_page_shift : args.page_shift);
  }

  INLINE const u8* page_start(int slot) const {
    return (is_window ? args.window_kv : args.kv) +
           page(slot) * (is_window ? args.window_page_stride : args.page_stride);
  }
};

// A piece of the work: up to HEADS heads of one token, over every `splits`-th tile of KEYS slots.
// Dealing tiles out in turn keeps the shares even when a short row ends in -1. A tile lies in one pool.
template <int HEADS, int KEYS>
struct Share {
  const Arguments& args;
  u32 number, token, first_head;
  int split, heads, tiles;

  INLINE Share(const Arguments& arguments) : args(arguments) { take(blockIdx.x); }

  INLINE void take(u32 share) {
    number = share;
    const u32 group = divide(number, args.splits_factor, args.splits_shift);
    token = divide(group, args.groups_factor, args.groups_shift);
    first_head = (group - token * args.groups) * HEADS;
    split = number - group * args.splits;
    heads = min(HEADS, args.heads - (int)first_head);
    tiles = divide(args.tiles - split + args.splits - 1, args.splits_factor, args.splits_shift);
  }

  // For a block that takes one share after another. Gives whether there was one more.
  INLINE bool advance() {
    if (number + gridDim.x >= args.shares) return false;
    take(number + gridDim.x);
    return true;
  }

  INLINE Pool pool(int tile) const { return {args, WINDOW && tile * args.splits + split < args.window_tiles}; }

  // Gives whether the key's list reaches so far. Past the share's last tile, none does.
  INLINE bool find_slot(int tile, int key, const int*& address) const {
    const bool is_window = pool(tile).is_window;
    const u32 column = (tile * args.splits + split - (WINDOW && !is_window ? args.window_tiles : 0)) * KEYS + key;
    const u32 width = is_window ? args.window_width : args.width;
    address = (is_window ? args.window_slots : args.slots) + (u64)token * width + column;
    return column < width;
  }

  INLINE int slot(int tile, int key) const {
    const int* address;
    return find_slot(tile, key, address) ? *address : -1;
  }

  // All but the last 64 columns, and those.
  INLINE const u8* query(int head) const {
    return args.q + token * args.q_token_stride + (first_head + head) * args.q_head_stride;
  }
  INLINE const u8* query_tail(int head) const {
    return args.q_tail + token * args.tail_token_stride + (first_head + head) * args.tail_head_stride;
  }

  // It comes from global memory, so a kernel reads it well before its end.
  INLINE float sink(int head) const {
    return args.sink && head < heads ? args.sink[first_head + head] : minus_infinity();
  }

  INLINE bool is_part() const { return args.splits > 1; }
  INLINE i64 part(int head) const { return ((i64)token * args.heads + first_head + head) * args.splits + split; }
  INLINE u8* output(int head) const { return args.out + part(head) * (2 * VALUE_DIM); }
  INLINE u32 pack(float low, float high) const { return is_part() ? pack_f16(low, high) : pack_bf16(low, high); }

  INLINE void summarize(int head, int quarter, Summary summary) const {
    if (head >= heads) return;
    if (is_part()) ((Summary*)args.lse)[part(head) * QUARTERS + quarter] = summary;
    else if (args.lse && quarter == 0) args.lse[part(head)] = summary.lse_log2 * LN_2;
  }

  // For the head in `half` of a quad's fragments, which span whole quarters. `norm` normalizes the sums.
  // Stores the summaries, and returns the factor for the sums on their way to `output`.
  template <int TILES>
  INLINE float conclude(const float (&sums)[TILES][4], int half, int head, int quarter, float norm,
                        float lse_log2) const {
    F16Range range;
    if (is_part()) {
      // A bound will do, and sums run beside maxima.
      const auto bound = [&](int i) { return fabsf(sums[i][2 * half]) + fabsf(sums[i][2 * half + 1]); };
#pragma unroll
      for (int i = 0; i < TILES; i += 2) range.include(bound(i), bound(i + 1));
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
  // The weight goes into the total times `counted`.
  INLINE float weigh(float logit, float scale_log2, float counted = 1) {
    const float weight = fast_exp2(__fmul_rn(logit, scale_log2) - top);
    total += weight * counted;
    return weight;
  }

  // Both steps, for a head that lies along a quad.
  template <int TILES>
  INLINE float update(float (&logits)[TILES][4], int half, float scale_log2, const float* counted = nullptr) {
    float best = minus_infinity();
#pragma unroll
    for (int i = 0; i < TILES; ++i) best = fmaxf(best, fmaxf(logits[i][2 * half], logits[i][2 * half + 1]));
    const float decay = raise(quad_max(best), scale_log2);
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) {
      float& value = logits[i / 2][2 * half + i % 2];
      value = weigh(value, scale_log2, counted ? counted[i] : 1);
    }
    return decay;
  }

  // Also for a head that lies along a quad.
  INLINE float finish(float sink, float& lse_log2) const {
    return finish_softmax(top, quad_sum(total), sink, lse_log2);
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
