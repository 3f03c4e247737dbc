// Histograms of scores, with the best in bin 0.
#pragma once
#include "portable/top_k_row.cuh"

constexpr int MOST_RAMPS = 3;

// Keeps the order of scores. Adding zero turns -0 into 0, and every NaN into the one that sorts above all.
INLINE u32 ordered(float score) {
  const int bits = __float_as_int(__fadd_rn(score, 0.0f));
  return bits ^ (bits >> 31 | 0x80000000);
}

INLINE float unordered(u32 bits) { return __uint_as_float(bits ^ ((int)~bits >> 31 | 0x80000000)); }

// No two are equal, and the earlier key wins a tie. Keys have at most 25 bits.
INLINE u64 candidate(float score, u32 key) { return (u64)ordered(score) << 32 | ~key << 7; }
INLINE u32 key_of(u64 candidate) { return ~(u32)candidate >> 7; }

// The first bin by whose end `wanted` have been counted in the team's histograms, or else the last.
INLINE Cut find_cut(Shared& shared, const u32* histogram, u32 wanted, Team team) {
  const int warp = warp_number(), lane = threadIdx.x % 32;
  if (team.is_cluster()) cluster_sync();
  else __syncthreads();
  if (warp < BINS / 32) {
    u32 count = 0;
    if (team.is_cluster()) {
      u32 counts[16];
#pragma unroll
      for (int rank = 0; rank < 16; ++rank)
        counts[rank] = rank < team.blocks ? *of_peer(histogram + threadIdx.x, rank) : 0;
#pragma unroll
      for (const u32 of_block : counts) count += of_block;
    } else {
      count = histogram[threadIdx.x];
    }
    u32 through = warp_prefix_sum(count);
    if (lane == 31) shared.of_warp[warp].x = through;
    sync_threads<BINS>();
    through += __reduce_add_sync(ALL_LANES, lane < warp ? shared.of_warp[lane].x : 0);
    if (through - count < wanted && (through >= wanted || threadIdx.x == BINS - 1))
      shared.cut = {threadIdx.x, through - count, count};
  }
  __syncthreads();
  return shared.cut;
}

// For another pass, once the whole team has read the last.
INLINE void clear_histogram(u32* histogram, Team team) {
  if (team.is_cluster()) cluster_sync();
  if (threadIdx.x < BINS) histogram[threadIdx.x] = 0;
  __syncthreads();
}

struct Reserved {
  u32 own, of_warp, end;  // this thread's first place, how many its warp takes, and the place after those
};

// Room in a list to which each thread of the warp adds `count` entries.
INLINE Reserved reserve(u32* length, u32 count) {
  const u32 total = __reduce_add_sync(ALL_LANES, count);
  u32 start = add_once(length, total);
  const u32 through = warp_prefix_sum(count);
  start = __shfl_sync(ALL_LANES, start, 0);
  return {start + through - count, total, start + total};
}

// Bit i says whether values[i] is below the bound. NaN is not.
INLINE u32 mask_below(const float (&values)[HELD], float bound) {
  u32 mask = 0;
#pragma unroll
  for (int i = HELD - 1; i >= 0; --i) mask = __funnelshift_l(__float_as_uint(__fadd_rn(values[i], -bound)), mask, 1);
  return mask;
}

// From a lane's first score of a chunk to its ith.
INLINE int held_offset(int i) { return i + 31 * (i & ~3); }

// Clears one bit of such a mask, and gives its offset.
INLINE int take_held(u32& mask) {
  const int i = 31 - __clz(mask);
  mask ^= 1 << i;
  return held_offset(i);
}
