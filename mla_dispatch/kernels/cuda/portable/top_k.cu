// An exact top-k fused with the page lookup. One cluster takes one row.
//
// A candidate is 64 bits: its score in an order-keeping form, then its position inverted. So no two are equal, and
// the lower position wins a tie. The cluster narrows down the k-th largest, 12 bits a pass, until all that may be
// above it fit in one block; one pass is the usual. The first block then finishes among those, in registers.
// The build defines THREADS, BLOCKS_PER_SM, TOPK, PAGE_SIZE, SORTED and SHARED_BYTES.
#include "common/ptx.cuh"

constexpr int DIGIT_BITS = 12, BINS = 1 << DIGIT_BITS, OWNED = BINS / THREADS;
constexpr int HELD = (TOPK + BINS + THREADS - 1) / THREADS;  // finalists a thread
constexpr int SOLO_LENGTH = 8192;                            // up to here, barriers cost more than other blocks save
static_assert(TOPK <= BINS, "the winners reuse the histogram's memory");

struct Arguments {
  const float* scores;
  const int* table;
  const int* seq_lens;
  const int* requests;  // null for a decode batch, as is `later`
  const int* later;
  int* out;
  i64 score_stride, table_stride, page_step, length_step;
  int next_n, width, cluster_size;
};

struct Shared {
  alignas(16) u32 histogram[BINS];
  u32 cluster_histogram[BINS];
  uint2 finalists[HELD * THREADS];  // position, score
  u32 warp_totals[32];
  u32 finalist_count, digit, above, within;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch gives too little shared memory");

// Adding zero turns -0 into 0, and every NaN into the one that sorts first.
INLINE u32 ordered(float score) {
  const int bits = __float_as_int(__fadd_rn(score, 0.0f));
  return bits ^ (bits >> 31 | 0x80000000);
}

INLINE u64 candidate(float score, int position) { return (u64)ordered(score) << 32 | (u32)~position; }

// The sum of `value` over all lower threads.
INLINE u32 block_offset(u32 value, Shared& shared) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const u32 through = warp_prefix_sum(value);
  if (lane == 31) shared.warp_totals[warp] = through;
  __syncthreads();
  return __reduce_add_sync(ALL_LANES, lane < warp ? shared.warp_totals[lane] : 0) + through - value;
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
    const int first = BINS - OWNED * (threadIdx.x + 1);
    alignas(16) u32 counts[OWNED];
    u32 sum = 0;
#pragma unroll
    for (int i = 0; i < OWNED; i += 4) {
      *(uint4*)(counts + i) = *(uint4*)(histogram + first + i);
      *(uint4*)(histogram + first + i) = {};
      sum += counts[i] + counts[i + 1] + counts[i + 2] + counts[i + 3];
    }
    u32 passed = above + block_offset(sum, shared);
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

// One block's stretch of a row: aligned quads of scores, and for a few threads one of the scores left over.
struct Stretch {
  static constexpr int QUADS = 4;  // a thread has in flight

  const float* scores;
  int begin, end, leftover;

  INLINE Stretch(const float* row, int length, int rank, int blocks) : scores(row) {
    const int head = min((int)(-(u64)row / 4 % 4), length), quads = (length - head) / 4;
    const int each = (quads + blocks - 1) / blocks, thread = threadIdx.x;
    begin = head + 4 * rank * each;
    end = head + 4 * min(quads, (rank + 1) * each);
    leftover = thread < head ? thread : thread + 4 * quads;
    if (rank > 0 || leftover >= length) leftover = -1;
  }

  // Calls visit(four scores, the first one's position, how many of them count), whole warps at a time.
  template <typename Visit>
  INLINE void for_each_quad(Visit visit) const {
    const int lane = threadIdx.x % 32;
    const float extra = leftover >= 0 ? scores[leftover] : 0;
#pragma unroll 1
    for (int base = begin + 4 * threadIdx.x; base - 4 * lane < end; base += 4 * QUADS * THREADS) {
      float4 quads[QUADS];
#pragma unroll
      for (int i = 0; i < QUADS; ++i) quads[i] = *(const float4*)(scores + min(base + 4 * i * THREADS, end - 4));
#pragma unroll
      for (int i = 0; i < QUADS; ++i) {
        const int position = base + 4 * i * THREADS;
        if (position - 4 * lane < end) visit(quads[i], position, position < end ? 4 : 0);
      }
    }
    if (threadIdx.x < 32) visit(float4{extra}, leftover, leftover >= 0);
  }

  template <typename Visit>
  INLINE void for_each(Visit visit) const {
    for_each_quad([&](float4 quad, int position, int count) {
      if (count == 0) return;
      visit(quad.x, position);
      if (count == 4) visit(quad.y, position + 1), visit(quad.z, position + 2), visit(quad.w, position + 3);
    });
  }

  // Finalists are stored as they were read, and become candidates in the block that gathers them.
  template <typename Keep>
  INLINE void append_finalists(Shared& shared, Keep keep) const {
    for_each_quad([&](float4 quad, int position, int count) {
      const float values[4] = {quad.x, quad.y, quad.z, quad.w};
      bool kept[4];
      u32 total = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) total += kept[i] = i < count && keep(values[i], position + i);
      if (!total) return;
      uint2* place = shared.finalists + atomicAdd(&shared.finalist_count, total);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (kept[i]) *place++ = {(u32)(position + i), __float_as_uint(values[i])};
    });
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
    for (int rank = 0; rank < blocks; ++rank) peer_add(shared.cluster_histogram + bin, rank, count);
  }
  cluster_deliver();
}

INLINE Bracket collect_finalists(const Stretch& stretch, Shared& shared, int blocks) {
  Bracket bracket;
  do {
    u32* histogram = shared.histogram;
    if (bracket.shift == 64)
      stretch.for_each([&](float score, int) { atomicAdd(histogram + (ordered(score) >> (32 - DIGIT_BITS)), 1); });
    else
      stretch.for_each([&](float score, int position) { bracket.count(histogram, candidate(score, position)); });
    __syncthreads();
    if (blocks > 1) share_histogram(shared, blocks);
    bracket.narrow(blocks > 1 ? shared.cluster_histogram : shared.histogram, shared);
    if (blocks > 1) cluster_arrive();  // this block's total is zero again
  } while (bracket.at_least_floor() > HELD * THREADS);

  const u32 key = bracket.floor >> 32;
  if (bracket.shift > 32 && key <= ordered(-minus_infinity())) {  // the floor is a plain score: compare floats
    const float floor = __uint_as_float(key >> 31 ? key ^ 0x80000000 : ~key);
    stretch.append_finalists(shared, [&](float score, int) { return !(score < floor); });
  } else {
    stretch.append_finalists(shared, [&](float score, int at) { return candidate(score, at) >= bracket.floor; });
  }
  __syncthreads();
  return bracket;
}

// Deals the lists of all blocks out to this block's threads.
INLINE void gather_finalists(u64 (&held)[HELD], const Shared& shared, int blocks, u32 total) {
  const int lane = threadIdx.x % 32;
  const u32 count = lane < blocks && blocks > 1 ? peer_load(&shared.finalist_count, lane) : 0;
  const u32 start = blocks > 1 ? warp_prefix_sum(count) - count : 0;
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    if (i * THREADS >= total) break;
    const u32 at = min(i * THREADS + threadIdx.x, total - 1);
    if (blocks == 1) {
      held[i] = *(const u64*)(shared.finalists + at);
      continue;
    }
    int rank = 0;  // the last block whose list starts at or before `at`
#pragma unroll
    for (int step = 8; step; step /= 2)
      if (__shfl_sync(ALL_LANES, start, rank + step) <= at) rank += step;
    held[i] = peer_load((const u64*)shared.finalists + (at - __shfl_sync(ALL_LANES, start, rank)), rank);
  }
}

// Leaves the winners' positions at the start of the histogram.
INLINE void pick_winners(Bracket bracket, Shared& shared, int blocks) {
  const u32 total = bracket.at_least_floor();
  u64 held[HELD];
  gather_finalists(held, shared, blocks, total);
  const auto for_each_held = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      if (i * THREADS + threadIdx.x >= total) break;
      visit(held[i]);
    }
  };
  for_each_held([](u64& value) { value = candidate(__uint_as_float(value >> 32), (int)value); });
  while (bracket.at_least_floor() > TOPK) {
    for_each_held([&](u64 value) { bracket.count(shared.histogram, value); });
    __syncthreads();
    bracket.narrow(shared.histogram, shared);
  }
  u32 count = 0;
  for_each_held([&](u64 value) { count += value >= bracket.floor; });
  u32* place = shared.histogram + block_offset(count, shared);
  for_each_held([&](u64 value) {
    if (value >= bracket.floor) *place++ = ~(u32)value;
  });
  __syncthreads();
}

// Winners arrive in the order of their atomics, and attention sums in the order that it is given.
// This is a counting sort on the positions' leading bits, and a plain count within each bucket.
INLINE void sort_winners(Shared& shared, int length) {
  u32 *winners = shared.histogram, *ends = shared.cluster_histogram, *bucketed = (u32*)shared.finalists;
  const int shift = max(32 - __clz(length - 1) - DIGIT_BITS, 0);
  for (int i = threadIdx.x; i < TOPK; i += THREADS) atomicAdd(ends + (winners[i] >> shift), 1);
  __syncthreads();
  u32* owned = ends + OWNED * threadIdx.x;
  u32 sum = 0;
  for (int i = 0; i < OWNED; ++i) sum += owned[i];
  u32 start = block_offset(sum, shared);
  for (int i = 0; i < OWNED; ++i) {
    const u32 count = owned[i];
    owned[i] = start;
    start += count;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < TOPK; i += THREADS) bucketed[atomicAdd(ends + (winners[i] >> shift), 1)] = winners[i];
  __syncthreads();
  for (int i = threadIdx.x; i < TOPK; i += THREADS) {
    const u32 position = bucketed[i], bucket = position >> shift, first = bucket ? ends[bucket - 1] : 0;
    u32 place = first;
    for (u32 other = first; other < ends[bucket]; ++other) place += bucketed[other] < position;
    winners[place] = position;
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) top_k(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(16) u8 memory[];
  Shared& shared = *(Shared*)memory;
  const int token = blockIdx.x / args.cluster_size, rank = blockIdx.x % args.cluster_size;
  for (int bin = 4 * threadIdx.x; bin < BINS; bin += 4 * THREADS)
    *(uint4*)(shared.histogram + bin) = *(uint4*)(shared.cluster_histogram + bin) = {};
  if (threadIdx.x == 0) shared.finalist_count = 0;
  __syncthreads();
  follow_previous_kernel();

  const int request = args.next_n ? token / args.next_n : args.requests[token];
  const int later = args.next_n ? args.next_n - 1 - token % args.next_n : args.later[token];
  const int length = min(max(args.seq_lens[request * args.length_step], 0) - later, args.width);
  const int blocks = length > SOLO_LENGTH ? args.cluster_size : 1;
  if (rank >= blocks) return;

  if (length > TOPK) {
    if (blocks > 1) cluster_arrive();
    const Stretch stretch(args.scores + token * args.score_stride, length, rank, blocks);
    const Bracket bracket = collect_finalists(stretch, shared, blocks);
    if (blocks > 1) {
      cluster_wait();
      cluster_sync();
    }
    if (rank == 0) pick_winners(bracket, shared, blocks);
    if (blocks > 1) cluster_leave();
    if (rank > 0) return;
    if (SORTED) sort_winners(shared, length);
  }

  const int* pages = args.table + request * args.table_stride;
#pragma unroll
  for (int column = threadIdx.x; column < TOPK; column += THREADS) {
    i64 slot = -1;
    if (column < length) {
      const u32 position = length > TOPK ? shared.histogram[column] : column;
      slot = (i64)pages[position / PAGE_SIZE * args.page_step] * PAGE_SIZE + position % PAGE_SIZE;
    }
    args.out[(i64)token * TOPK + column] = (u64)slot <= 0x7fffffff ? slot : -1;
  }
}
