// Winners arrive in the order of their atomics, and attention sums in the order that it is given. This sorts them by
// key: a counting sort on the leading bits, then a plain count within each bucket.
#pragma once
#include "portable/top_k_row.cuh"

constexpr int OWNED_BUCKETS = 8, BUCKETS = OWNED_BUCKETS * THREADS, BUCKET_BITS = BUCKETS < 4096 ? 11 : 12;
static_assert(BUCKETS <= CAPACITY && PICKS <= CAPACITY, "the sort works where the scores and their keys were");

// The sum of `value` over all lower threads.
INLINE u32 block_offset(u32 value, Shared& shared) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const u32 through = warp_prefix_sum(value);
  if (lane == 31) shared.of_warp[warp].x = through;
  __syncthreads();
  return __reduce_add_sync(ALL_LANES, lane < warp ? shared.of_warp[lane].x : 0) + through - value;
}

INLINE void sort_winners(Shared& shared, int keys) {
  u32 *winners = shared.winners, *ends = (u32*)shared.scores, *bucketed = shared.keys;
  const int shift = max(32 - __clz(keys - 1) - BUCKET_BITS, 0);
  const auto bucket_of = [&](u32 key) { return (key >> shift) % (1 << BUCKET_BITS); };
  for (int i = threadIdx.x; i < BUCKETS; i += THREADS) ends[i] = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < PICKS; i += THREADS) atomicAdd(ends + bucket_of(winners[i]), 1);
  __syncthreads();
  uint4* owned = (uint4*)(ends + OWNED_BUCKETS * threadIdx.x);
  alignas(16) u32 counts[OWNED_BUCKETS];
  u32 sum = 0;
#pragma unroll
  for (int i = 0; i < OWNED_BUCKETS / 4; ++i) ((uint4*)counts)[i] = owned[i];
#pragma unroll
  for (u32& count : counts) sum += count, count = sum - count;
  const u32 start = block_offset(sum, shared);
#pragma unroll
  for (u32& count : counts) count += start;
#pragma unroll
  for (int i = 0; i < OWNED_BUCKETS / 4; ++i) owned[i] = ((uint4*)counts)[i];
  __syncthreads();
  for (int i = threadIdx.x; i < PICKS; i += THREADS) bucketed[atomicAdd(ends + bucket_of(winners[i]), 1)] = winners[i];
  __syncthreads();
  for (int i = threadIdx.x; i < PICKS; i += THREADS) {
    const u32 key = bucketed[i], bucket = bucket_of(key), first = bucket ? ends[bucket - 1] : 0;
    u32 place = first;
    for (u32 other = first; other < ends[bucket]; ++other) place += bucketed[other] < key;
    winners[place] = key;
  }
  __syncthreads();
}
