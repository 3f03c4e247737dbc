// An exact top-k fused with the page lookup, which reads a row once.
//
// A row's scores go to the shared memory of one block or of a cluster; of a long row, only those above a floor taken
// from a sample. One histogram of them leaves a few dozen ties to rank. Samples decide only the speed: where they
// mislead, a finer histogram or a radix select takes over.
//
// Defined by the build: see `defines` in top_k.py.
#include "portable/top_k_pick.cuh"

constexpr int UNSETTLED = -2, NOT_OURS = -1;  // in place of the tokens that a row sees

// As many of the cluster's blocks as it takes to hold the scores.
INLINE Team team_for(const Arguments& a, const Row& row) {
  const Scores scores(a, row);
  const int needed = (u32)(scores.end - scores.origin() + CAPACITY - 1) / CAPACITY;
  return {(int)cluster_rank(), is_contested(a, row) ? min(needed, a.team_size) : 1};
}

// One warp tells all the cluster's blocks how many tokens the row sees, so they agree even if the length changes.
INLINE void settle(const Arguments& a, const Row& row, Shared& shared) {
  const int keys = __shfl_sync(ALL_LANES, row.keys(a), 0), seen = __shfl_sync(ALL_LANES, row.seen, 0);
  const bool ours = keys <= a.most_keys && (!a.outlier_keys || keys <= a.outlier_keys || keys <= outlier_bound(a));
  const int lane = threadIdx.x % 32;
  if (lane < a.team_size) *(volatile int*)of_peer(&shared.settled, lane) = ours ? seen : NOT_OURS;
}

INLINE int await_settled(const Shared& shared) {
  if (threadIdx.x == 0) wait_until_changed(&shared.settled, UNSETTLED);
  __syncthreads();
  return __shfl_sync(ALL_LANES, shared.settled, 0);
}

// A cluster serves one row.
extern "C" __global__ void __launch_bounds__(THREADS, 2) top_k(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(16) u8 memory[];
  Shared& shared = *kept_shared((Shared*)memory);
  const int token = a.tokens - 1 - cluster_number();  // a prompt's last rows are the longest, and the last scored
  const bool clustered = a.team_size > 1, reads = warp_number() == WARPS - 1, settles = reads && cluster_rank() == 0;
  if (threadIdx.x == 0) shared.settled = UNSETTLED;
  if (clustered) cluster_arrive();

  // Any length leads only to addresses inside the tensors. So a decode batch guesses that its lengths are final while
  // the kernel before it still runs. The launch for outliers, if there is one, has already waited for that kernel.
  const bool guessing = a.next_n && !a.outlier_keys;
  if (!guessing && !a.outlier_keys) wait_for_previous_kernel();
  Reading reading = {};
  if (reads) reading = Reading(a, token);
  if (cluster_rank() == 0) warm_scores(a, token);
  Row row = begin_row(a, token, reading, shared);
  if (clustered) cluster_wait();
  if (guessing) wait_for_previous_kernel();
  admit_next_kernel();
  if (settles && guessing) reading.repeat(a);

  Team team = team_for(a, row);
  bool begun =
      team.rank < team.blocks && is_contested(a, row) && row.keys(a) <= a.most_keys && is_held_whole({a, row}, team);
  if (begun) begin_whole(a, row, shared, team);
  if (settles) settle(a, reading.row(a), shared);
  const int seen = await_settled(shared);
  if (seen != row.seen) {
    wait_for_copies<0>();
    __syncthreads();
    row.seen = max(seen, 0), begun = false;
    team = team_for(a, row);
  }
  if (seen != NOT_OURS && team.rank < team.blocks) serve(a, row, shared, team, begun);
  // What follows this launch must follow the one for outliers too.
  if (a.outlier_keys && token == 0) wait_for_previous_kernel();
}
