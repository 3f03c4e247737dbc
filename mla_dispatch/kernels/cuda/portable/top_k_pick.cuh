// All the steps of one row.
#pragma once
#include "portable/top_k_divide.cuh"
#include "portable/top_k_sort.cuh"

// Whether the scores decide any of the row's picks.
INLINE bool is_contested(const Arguments& a, const Row& row) { return PICKS > 0 && row.keys(a) > PICK_COUNT; }

INLINE void pick(const Arguments& a, const Row& row, Shared& shared, Team team, const Contents& contents) {
  const Scores scores(a, row);
  const u32 sure = divide(scores, contents, shared, team), from_ties = PICKS - sure;

  // The first block's winners come first, then the ties that it settles, then the other blocks' winners.
  u32 first = 0, count = sure;
  if (team.is_cluster()) {
    cluster_sync();
    if (team.rank == 0) {
      gather_ties(shared, team);
    } else {
      const int lane = threadIdx.x % 32;
      first = min(__reduce_add_sync(ALL_LANES, lane < team.rank ? *of_peer(&shared.won, lane) : 0), sure);
    }
    count = min(shared.won, sure - first);
    if (team.rank) first += from_ties;
    if (SORTED) {
      for (u32 i = threadIdx.x; team.rank && i < count; i += THREADS)
        *of_peer(shared.winners + first + i, 0) = shared.winners[i];
      cluster_deliver();
    } else {
      cluster_arrive();
    }
  } else {
    __syncthreads();
  }
  if (team.rank == 0) settle_ties(shared, count, from_ties), count += from_ties;
  if (SORTED && team.rank == 0) sort_winners(shared, row.keys(a)), count = PICKS;
  if (!SORTED || team.rank == 0) write_winners(a, row, shared, first, count);
  if (!SORTED && team.is_cluster()) cluster_wait();  // a block's memory must outlive the others' reads of it
}

INLINE void write_undecided(const Arguments& a, const Row& row, Team team) {
  if (team.rank == team.blocks - 1 && (WIDTH > PICKS * PICK_TOKENS || !is_contested(a, row))) write_rest(a, row);
}

INLINE void serve(const Arguments& a, const Row& row, Shared& shared, Team team, bool begun = false) {
  write_undecided(a, row, team);
  if (is_contested(a, row)) pick(a, row, shared, team, load(a, row, shared, team, begun));
}
