// An exact top-k fused with the page lookup. One cluster takes one row.
//
// A candidate is 64 bits: its score in an order-keeping form, then its position inverted. So no two are equal, and
// the lower position wins a tie. The cluster narrows down the k-th largest, 12 bits a pass, until all that may be
// above it fit in one block; one pass is the usual. The first block then finishes among those, in registers.
// The build defines THREADS, BLOCKS_PER_SM, TOPK, PAGE_SIZE, SORTED and SHARED_BYTES.
#include "ptx.cuh"

constexpr int DIGIT_BITS = 12, BINS = 1 << DIGIT_BITS;
constexpr int HELD = (TOPK + BINS + THREADS - 1) / THREADS;  // finalists a thread
constexpr int SOLO_LENGTH = 8192;                            // up to here, barriers cost more than other blocks save
static_assert(TOPK <= BINS, "the winners reuse the histogram's memory");

struct Arguments {
  const float* scores;
  const int* block_table;
  const int* seq_lens;
  const int* token_requests;  // null for a decode batch, as is token_later
  const int* token_later;
  int* out;
  i64 score_stride, table_row_stride, table_column_stride, seq_lens_stride;
  int next_n, width, cluster_size;
};

struct Shared {
  alignas(16) u32 histogram[BINS];
  u32 cluster_histogram[BINS];
  u64 finalists[HELD * THREADS];
  u32 warp_totals[32];
  u32 finalist_count, winner_count, digit, above, within;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch gives too little shared memory");

// Adding zero turns -0 into 0, and every NaN into the one that sorts first. No score maps to 0.
INLINE u32 ordered(float score) {
  const int bits = __float_as_int(__fadd_rn(score, 0.0f));
  return bits ^ (bits >> 31 | 0x80000000);
}

INLINE u64 candidate(u32 key, int position) { return (u64)key << 32 | (u32)~position; }

INLINE u32 warp_prefix_sum(u32 value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const u32 other = __shfl_up_sync(ALL_LANES, value, distance);
    if (threadIdx.x % 32 >= distance) value += other;
  }
  return value;
}

// The first of `count` places for this lane, taken with one atomic a warp.
INLINE u32 reserve(u32* counter, u32 count) {
  const u32 through = warp_prefix_sum(count);
  u32 first = 0;
  if (threadIdx.x % 32 == 31 && through) first = atomicAdd(counter, through);
  return __shfl_sync(ALL_LANES, first, 31) + through - count;
}

// The k-th largest candidate agrees with `floor` in every bit from `shift` up.
struct Bracket {
  u64 floor = 0;
  int shift = 64;
  u32 above = 0, within = 0;  // candidates beyond the bracket, and in it

  INLINE u32 at_least_floor() const { return above + within; }
  INLINE int next_shift() const { return max(shift - DIGIT_BITS, 0); }

  // Not for the first pass, whose shift is the whole width.
  INLINE void count(u32* histogram, u64 value) const {
    if ((value ^ floor) >> shift == 0) atomicAdd(histogram + (value >> next_shift()) % BINS, 1);
  }

  // Fixes the next digit from its histogram, and leaves that zeroed.
  INLINE void narrow(u32* histogram, Shared& shared) {
    constexpr int OWNED = BINS / THREADS;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, first = BINS - OWNED * (threadIdx.x + 1);
    alignas(16) u32 counts[OWNED];
    u32 sum = 0;
#pragma unroll
    for (int i = 0; i < OWNED; i += 4) {
      *(uint4*)(counts + i) = *(uint4*)(histogram + first + i);
      *(uint4*)(histogram + first + i) = {};
      sum += counts[i] + counts[i + 1] + counts[i + 2] + counts[i + 3];
    }
    const u32 through = warp_prefix_sum(sum);
    if (lane == 31) shared.warp_totals[warp] = through;
    __syncthreads();
    u32 passed = above + __reduce_add_sync(ALL_LANES, lane < warp ? shared.warp_totals[lane] : 0) + through - sum;
    if (passed < TOPK && passed + sum >= TOPK) {
#pragma unroll
      for (int i = OWNED - 1; i >= 0; --i) {
        if (passed < TOPK && passed + counts[i] >= TOPK)
          shared.digit = first + i, shared.above = passed, shared.within = counts[i];
        passed += counts[i];
      }
    }
    __syncthreads();
    shift = next_shift();
    floor |= (u64)shared.digit << shift;
    above = shared.above, within = shared.within;
  }
};

// One block's stretch of a row, read in batches of 16 keys a thread. Keys past its end are 0.
struct Stretch {
  static constexpr int BATCH = 16 * THREADS;

  const float* scores;
  int begin, end;

  INLINE int position(int base, int i) const { return base + i / 4 * 4 * THREADS + 4 * threadIdx.x + i % 4; }

  INLINE void load(u32 (&keys)[16], int base) const {
    const bool aligned = (u64)scores % 16 == 0;
    float4 values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (aligned && position(base, 4 * i) + 4 <= end) values[i] = __ldg((const float4*)(scores + position(base, 4 * i)));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int at = position(base, 4 * i);
      u32* four = keys + 4 * i;
      if (aligned && at + 4 <= end) {
        four[0] = ordered(values[i].x), four[1] = ordered(values[i].y);
        four[2] = ordered(values[i].z), four[3] = ordered(values[i].w);
      } else {
#pragma unroll
        for (int j = 0; j < 4; ++j) four[j] = at + j < end ? ordered(__ldg(scores + at + j)) : 0;
      }
    }
  }

  template <typename Visit>
  INLINE void for_each_batch(Visit visit) const {
#pragma unroll 1
    for (int base = begin; base < end; base += BATCH) {
      u32 keys[16];
      load(keys, base);
      visit(keys, base);
    }
  }
};

// Adds this block's histogram to every block's total. Few bins are in use, so sending beats fetching.
INLINE void share_histogram(Shared& shared, int blocks) {
  cluster_wait();
#pragma unroll
  for (int bin = threadIdx.x; bin < BINS; bin += THREADS) {
    const u32 count = shared.histogram[bin];
    if (!count) continue;
    shared.histogram[bin] = 0;
    for (int rank = 0; rank < blocks; ++rank) peer_add(peer_address(shared.cluster_histogram + bin, rank), count);
  }
  cluster_deliver();
}

INLINE Bracket collect_finalists(const Stretch& stretch, Shared& shared, int blocks) {
  Bracket bracket;
  do {
    stretch.for_each_batch([&](const u32(&keys)[16], int base) {
      if (bracket.shift == 64) {
#pragma unroll
        for (int i = 0; i < 16; ++i)
          if (keys[i]) atomicAdd(shared.histogram + (keys[i] >> (32 - DIGIT_BITS)), 1);
      } else {
#pragma unroll
        for (int i = 0; i < 16; ++i) bracket.count(shared.histogram, candidate(keys[i], stretch.position(base, i)));
      }
    });
    __syncthreads();
    if (blocks > 1) share_histogram(shared, blocks);
    bracket.narrow(blocks > 1 ? shared.cluster_histogram : shared.histogram, shared);
    if (blocks > 1) cluster_arrive();  // this block's total is zero again
  } while (bracket.at_least_floor() > HELD * THREADS);

  stretch.for_each_batch([&](const u32(&keys)[16], int base) {
    u32 kept = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i)
      if (candidate(keys[i], stretch.position(base, i)) >= bracket.floor) kept |= 1 << i;
    u64* place = shared.finalists + reserve(&shared.finalist_count, __popc(kept));
#pragma unroll
    for (int i = 0; i < 16; ++i)
      if (kept >> i & 1) *place++ = candidate(keys[i], stretch.position(base, i));
  });
  __syncthreads();
  return bracket;
}

// Deals the lists of all blocks out to this block's threads.
INLINE void gather_finalists(u64 (&held)[HELD], const Shared& shared, int blocks) {
  const int lane = threadIdx.x % 32;
  const u32 count = lane < blocks ? peer_load_u32(peer_address(&shared.finalist_count, lane)) : 0;
  const u32 through = warp_prefix_sum(count), start = through - count, total = __shfl_sync(ALL_LANES, through, 31);
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    const u32 at = i * THREADS + threadIdx.x;
    held[i] = 0;
    if (at - lane >= total) continue;
    int rank = 0;  // the last block whose list starts at or before `at`
#pragma unroll
    for (int step = 8; step; step /= 2)
      if (__shfl_sync(ALL_LANES, start, rank + step) <= at) rank += step;
    const u32 within = at - __shfl_sync(ALL_LANES, start, rank);
    if (at < total) held[i] = peer_load(peer_address(shared.finalists + within, rank));
  }
}

// Leaves the winners' positions at the start of the histogram.
INLINE void pick_winners(const u64 (&held)[HELD], Bracket bracket, Shared& shared) {
  while (bracket.at_least_floor() > TOPK) {
#pragma unroll
    for (int i = 0; i < HELD; ++i) bracket.count(shared.histogram, held[i]);
    __syncthreads();
    bracket.narrow(shared.histogram, shared);
  }
  u32 count = 0;
#pragma unroll
  for (int i = 0; i < HELD; ++i) count += held[i] >= bracket.floor;
  u32* place = shared.histogram + reserve(&shared.winner_count, count);
#pragma unroll
  for (int i = 0; i < HELD; ++i)
    if (held[i] >= bracket.floor) *place++ = ~(u32)held[i];
  __syncthreads();
}

// Winners arrive in the order of their atomics, and attention sums in the order that it is given.
// A bitonic network in which every comparison is ascending needs no padding.
INLINE void sort_winners(u32* winners) {
  for (int size = 2; size < 2 * TOPK; size *= 2) {
    for (int distance = size / 2; distance; distance /= 2) {
      for (int pair = threadIdx.x; pair < TOPK; pair += THREADS) {
        const int low = 2 * pair - (pair & (distance - 1)), high = low ^ (2 * distance == size ? size - 1 : distance);
        if (high >= TOPK) continue;
        const u32 a = winners[low], b = winners[high];
        winners[low] = min(a, b), winners[high] = max(a, b);
      }
      __syncthreads();
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) top_k(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(16) u8 memory[];
  Shared& shared = *(Shared*)memory;
  const int token = blockIdx.x / args.cluster_size, rank = blockIdx.x % args.cluster_size;
  for (int bin = 4 * threadIdx.x; bin < BINS; bin += 4 * THREADS)
    *(uint4*)(shared.histogram + bin) = *(uint4*)(shared.cluster_histogram + bin) = {};
  if (threadIdx.x == 0) shared.finalist_count = shared.winner_count = 0;
  __syncthreads();
  wait_for_previous_kernel();

  const int request = args.next_n ? token / args.next_n : args.token_requests[token];
  const int later = args.next_n ? args.next_n - 1 - token % args.next_n : args.token_later[token];
  const int length = min(max(args.seq_lens[request * args.seq_lens_stride], 0) - later, args.width);
  const int blocks = length > SOLO_LENGTH ? args.cluster_size : 1;
  if (rank >= blocks) return;

  if (length > TOPK) {
    if (blocks > 1) cluster_arrive();
    const int each = (length + 4 * blocks - 1) / (4 * blocks) * 4;
    const Stretch stretch = {args.scores + token * args.score_stride, rank * each, min(length, (rank + 1) * each)};
    const Bracket bracket = collect_finalists(stretch, shared, blocks);
    u64 held[HELD];
    if (blocks > 1) {
      cluster_wait();
      cluster_sync();
      if (rank > 0) {
        cluster_sync();  // this block's memory must outlive the first block's reads of it
        return;
      }
      gather_finalists(held, shared, blocks);
    } else {
#pragma unroll
      for (int i = 0; i < HELD; ++i)
        held[i] = i * THREADS + threadIdx.x < shared.finalist_count ? shared.finalists[i * THREADS + threadIdx.x] : 0;
    }
    pick_winners(held, bracket, shared);
    if (blocks > 1) cluster_sync();
    if (SORTED) sort_winners(shared.histogram);
  }

  const int* pages = args.block_table + request * args.table_row_stride;
#pragma unroll
  for (int column = threadIdx.x; column < TOPK; column += THREADS) {
    i64 slot = -1;
    if (column < length) {
      const u32 position = length > TOPK ? shared.histogram[column] : column;
      slot = (i64)__ldg(pages + position / PAGE_SIZE * args.table_column_stride) * PAGE_SIZE + position % PAGE_SIZE;
    }
    args.out[(i64)token * TOPK + column] = (u64)slot <= 0x7fffffff ? slot : -1;
  }
}
