// How a team works without a cluster. Each block lists the scores above the floor in its slices of the row, and leaves
// the list in global memory. The last to do so pools them all and goes on alone, so no block ever waits for another.
#pragma once
#include "portable/top_k_load.cuh"

constexpr u32 LARGEST_TEAM = 16;
static_assert(WARPS >= LARGEST_TEAM, "each list takes a warp to fetch it");

// Lists are padded to whole quads with -inf, which no floor admits.
struct Mailbox {
  float4 scores[CAPACITY / 4];
  uint4 keys[CAPACITY / 4];
  u32 quads;     // more than fit, if the list overflowed
  u32 arrivals;  // of the team whose first mailbox this is
  u32 padding[30];
};
static_assert(sizeof(Mailbox) == 65536 + 128, "MAILBOX_BYTES in top_k_pooled.py");

// Every block of a launch arrives once, whatever length it read. A row's blocks add up to LARGEST_TEAM, so a counter
// stands at a multiple of that between launches, and is never cleared.
INLINE u32 arrival_weight(const Arguments& a, int rank) { return rank ? 1 : LARGEST_TEAM + 1 - a.team_size; }

// For a row that one block serves, or none.
INLINE void arrive_empty_handed(const Arguments& a, Mailbox* mailboxes, int rank) {
  if (threadIdx.x == THREADS / 2) atomicAdd(&mailboxes->arrivals, arrival_weight(a, rank));
}

// Gives whether this block was the last.
INLINE bool post_list(const Arguments& a, Mailbox* mailboxes, const Shared& shared, int rank, u32 listed) {
  Mailbox& own = mailboxes[rank];
  const u32 quads = (listed + 3) / 4;
#pragma unroll 1
  for (u32 i = threadIdx.x; i < quads && listed <= CAPACITY; i += THREADS) {
    float4 scores = ((const float4*)shared.scores)[i];
    if (4 * i + 1 >= listed) scores.y = minus_infinity();
    if (4 * i + 2 >= listed) scores.z = minus_infinity();
    if (4 * i + 3 >= listed) scores.w = minus_infinity();
    own.scores[i] = scores, own.keys[i] = ((const uint4*)shared.keys)[i];
  }
  if (threadIdx.x == 0) own.quads = quads;
  __syncthreads();
  const u32 weight = arrival_weight(a, rank);
  return __syncthreads_or(threadIdx.x == 0 &&
                          (add_in_order(&mailboxes->arrivals, weight) + weight) % LARGEST_TEAM == 0);
}

// Gives the length of all the lists together. If that is over CAPACITY, none is fetched.
INLINE int fetch_lists(const Mailbox* mailboxes, Shared& shared, u32 blocks) {
  const u32 lane = threadIdx.x % 32, warps_each = WARPS / blocks;
  const u32 rank = warp_number() / warps_each, turn = warp_number() - rank * warps_each;
  const u32 of_lane = lane < blocks ? min(__ldcg(&mailboxes[lane].quads), CAPACITY) : 0;
  const Mailbox& mailbox = mailboxes[min(rank, blocks - 1)];
  const u32 first = 32 * turn + lane, step = 32 * warps_each;

  // A list of the usual length is read beside its length, and not after it.
  constexpr int EARLY = 3;
  float4 scores[EARLY];
  uint4 keys[EARLY];
#pragma unroll
  for (int i = 0; i < EARLY; ++i)
    scores[i] = __ldcg(mailbox.scores + first + i * step), keys[i] = __ldcg(mailbox.keys + first + i * step);

  const u32 total = __reduce_add_sync(ALL_LANES, of_lane);
  const u32 quads = __shfl_sync(ALL_LANES, 4 * total <= CAPACITY ? of_lane : 0, rank);
  const u32 start = __reduce_add_sync(ALL_LANES, lane < rank ? of_lane : 0);
#pragma unroll 1
  for (u32 i = first + EARLY * step; i < quads; i += step) {
    copy_or_zero(shared_address(shared.scores + 4 * (start + i)), mailbox.scores + i, true);
    copy_or_zero(shared_address(shared.keys + 4 * (start + i)), mailbox.keys + i, true);
  }
#pragma unroll
  for (int i = 0; i < EARLY; ++i) {
    if (first + i * step >= quads) break;
    ((float4*)shared.scores)[start + first + i * step] = scores[i];
    ((uint4*)shared.keys)[start + first + i * step] = keys[i];
  }
  commit_copies();
  wait_for_copies<0>();
  __syncthreads();
  return 4 * total;
}
