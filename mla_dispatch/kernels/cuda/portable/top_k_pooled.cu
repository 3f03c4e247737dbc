// top_k.cu without clusters: the blocks that share a long row meet in global memory, as top_k_pool.cuh describes.
#include "portable/top_k_pick.cuh"
#include "portable/top_k_pool.cuh"

INLINE bool is_ours(const Arguments& a, const Row& row) { return row.keys(a) <= a.most_keys; }

INLINE Team team_for(const Arguments& a, const Row& row, int rank) {
  const bool is_long = is_ours(a, row) && is_contested(a, row) && Scores(a, row).end - FIRST > a.pooled_keys;
  return {rank, is_long ? a.team_size : 1};
}

// The teams' first blocks start first, since they alone serve short rows.
extern "C" __global__ void __launch_bounds__(THREADS, 1) top_k_pooled(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(16) u8 memory[];
  Shared& shared = *kept_shared((Shared*)memory);
  const int rank = blockIdx.x / a.tokens, token = (rank + 1) * a.tokens - 1 - blockIdx.x;
  const bool reads = warp_number() == WARPS - 1;
  Row row;
  Team team;
  Contents contents;
  bool serves;

  // As in top_k.cu, a decode batch guesses that its lengths are final. The guess is checked once the scores are in.
#pragma unroll 1
  for (bool guessing = OVERLAPS && a.next_n;; guessing = false) {
    if (!guessing) follow_previous_kernel();
    Reading reading = {};
    if (reads) reading = Reading(a, token);
    if (rank == 0) warm_scores(a, token);
    row = begin_row(a, token, reading, shared);
    team = team_for(a, row, rank), serves = is_ours(a, row) && rank < team.blocks;
    if (guessing) follow_previous_kernel();
    if (reads && guessing) reading.repeat(a);
    if (serves && is_contested(a, row)) contents = load(a, row, shared, team, false);
    if (!guessing || !__syncthreads_or(reads && reading.row(a).seen != row.seen)) break;
  }

  Mailbox* mailboxes = (Mailbox*)a.mailboxes + token * a.team_size;
  if (a.team_size > 1 && team.blocks == 1) arrive_empty_handed(a, mailboxes, rank);
  if (!serves) return;
  write_undecided(a, row, team);
  if (!is_contested(a, row)) return;
  if (team.blocks > 1) {
    if (!post_list(a, mailboxes, shared, rank, contents.end)) return;
    contents.end = fetch_lists(mailboxes, shared, team.blocks);
  }
  pick(a, row, shared, {0, 1}, contents);
}
