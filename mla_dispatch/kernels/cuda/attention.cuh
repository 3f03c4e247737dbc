// What both attention kernels share: their arguments, the cache's rows, and the merge of a split row.
// The build defines FP8, ROPE (0 or 1), PAGE_SIZE, ROW_BYTES, ROPE_OFFSET and SHARED_BYTES.
#pragma once
#include "ptx.cuh"

constexpr int LATENT = 512;
constexpr int ROPE_DIM = ROPE ? 64 : 0;
constexpr int HEAD_DIM = LATENT + ROPE_DIM;
constexpr int USED_BYTES = ROPE_OFFSET + 2 * ROPE_DIM;
constexpr float LN_2 = 0.6931471805599453f;
constexpr float NO_LOGIT = -3e38f;  // finite, so that a masked logit minus the running maximum is never NaN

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
  int splits;  // the cluster's size, a power of two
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

  // The partial rows that a block collects from its cluster. It reuses the memory of the key tiles.
  struct Inbox {
    float rows[HEADS][PITCH];
    float lse_log2[HEADS];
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

  // Head h is merged by block h % splits, which keeps its parts in adjacent rows.
  INLINE int owner(int head) const { return head & (args.splits - 1); }
  INLINE int inbox_row(int head) const { return head - owner(head) + split; }

  INLINE u32 outbox(Inbox& inbox, int head) const { return peer_address(inbox.rows[inbox_row(head)], owner(head)); }

  INLINE void send_lse(Inbox& inbox, int head, float lse_log2) const {
    if (args.splits > 1) {
      peer_store(peer_address(&inbox.lse_log2[inbox_row(head)], owner(head)), __float_as_uint(lse_log2));
    } else if (args.lse) {
      args.lse[first_row + head] = lse_log2 * LN_2;
    }
  }

  // Sums the parts in a fixed order, so the result repeats. Each 128 threads take one head at a time.
  INLINE void merge(const Inbox& inbox, int thread, int threads) const {
    const int column = thread % 128 * 4, splits = args.splits;
    for (int head = split + thread / 128 * splits; head < heads; head += threads / 128 * splits) {
      const int first = head - split;
      float top = NO_LOGIT, total = 0;
      float4 sum = {};
#pragma unroll 4
      for (int part = 0; part < splits; ++part) top = fmaxf(top, inbox.lse_log2[first + part]);
#pragma unroll 4
      for (int part = 0; part < splits; ++part) {
        const float weight = fast_exp2(inbox.lse_log2[first + part] - top);
        const float4 x = *(const float4*)&inbox.rows[first + part][column];
        sum = {sum.x + weight * x.x, sum.y + weight * x.y, sum.z + weight * x.z, sum.w + weight * x.w};
        total += weight;
      }
      const float norm = total == 0 ? 0 : __fdividef(1, total);
      *(uint2*)(output(head) + 2 * column) = {pack_bf16(sum.x * norm, sum.y * norm),
                                              pack_bf16(sum.z * norm, sum.w * norm)};
      if (args.lse && column == 0) args.lse[first_row + head] = (top + __log2f(total)) * LN_2;
    }
  }
};

// The online softmax of one head, in base 2, as one lane of its quad sees it.
struct RunningSoftmax {
  // The maximum moves only when it is passed by this much, so accumulators are seldom rescaled.
  static constexpr float SLACK = 4;

  float top = NO_LOGIT, total = 0;

  // Turns this lane's logits into weights of at most 2^SLACK. Returns the factor for what was accumulated before.
  template <int TILES>
  INLINE float update(float (&logits)[TILES][4], int half, float scale_log2) {
    float best = minus_infinity(), decay = 1;
#pragma unroll
    for (int i = 0; i < TILES; ++i) best = fmaxf(best, fmaxf(logits[i][2 * half], logits[i][2 * half + 1]));
    best = __fmul_rn(quad_max(best), scale_log2);
    if (best > top + SLACK) {
      decay = fast_exp2(top - best);
      top = best;
    }
    total *= decay;
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) {
      float& value = logits[i / 2][2 * half + i % 2];
      // Not fused: rounded like `best`, the largest logit cancels exactly however large it is.
      value = fast_exp2(__fmul_rn(value, scale_log2) - top);
      total += value;
    }
    return decay;
  }

  // Returns the factor that normalizes the accumulators.
  INLINE float finish(float& lse_log2) const {
    const float sum = quad_sum(total);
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
