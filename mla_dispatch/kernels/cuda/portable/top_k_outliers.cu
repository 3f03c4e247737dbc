// The top-k of the few rows of a large batch that are far longer than the others, each with a whole cluster.
// top_k.cu follows at once, runs beside this, and leaves those rows alone.
#include "portable/top_k_pick.cuh"

// One warp lists the outliers, and gives their number.
INLINE int list_outliers(const Arguments& a, Row* rows) {
  const int bound = outlier_bound(a), lane = threadIdx.x % 32;
  int found = 0;
#pragma unroll 1
  for (int base = lane; base - lane < a.tokens; base += 8 * 32) {
    Reading readings[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) readings[i] = Reading(a, min(base + 32 * i, a.tokens - 1));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Row row = readings[i].row(a);
      const bool outlier = base + 32 * i < a.tokens && row.keys(a) > bound && row.keys(a) <= a.most_keys;
      const u32 outliers = __ballot_sync(ALL_LANES, outlier);
      const int number = found + __popc(outliers & (1u << lane) - 1);
      if (outlier && number < MOST_OUTLIERS) rows[number] = row;
      found += __popc(outliers);
    }
  }
  return min(found, MOST_OUTLIERS);
}

struct Outliers {
  Row rows[MOST_OUTLIERS];
  int count;
};
static_assert(sizeof(Shared) + sizeof(Outliers) <= SHARED_BYTES, "the launch gives too little shared memory");

extern "C" __global__ void __launch_bounds__(THREADS, 2) top_k_outliers(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(16) u8 memory[];
  Shared& shared = *kept_shared((Shared*)memory);
  Outliers& outliers = *(Outliers*)(&shared + 1);
  const Team team = {(int)cluster_rank(), a.team_size};
  follow_previous_kernel();

  // One block reads the lengths, so that all agree even if they change.
  if (team.rank == 0) {
    bool is_long = false;
    for (int token = threadIdx.x; token < a.tokens; token += THREADS)
      is_long |= describe_row(a, token).keys(a) > a.outlier_keys;
    is_long = __syncthreads_or(is_long);
    if (warp_number() == 0) outliers.count = is_long ? list_outliers(a, outliers.rows) : 0;
  }
  cluster_sync();
  if (team.rank && threadIdx.x < sizeof(Outliers) / 4)
    ((int*)&outliers)[threadIdx.x] = *of_peer((int*)&outliers + threadIdx.x, 0);
  cluster_sync();
#pragma unroll 1
  for (int i = cluster_number(); i < __shfl_sync(ALL_LANES, outliers.count, 0); i += a.teams) {
    shared.reset();
    const Row row = {outliers.rows[i].token, outliers.rows[i].request,
                     __shfl_sync(ALL_LANES, outliers.rows[i].seen, 0)};
    serve(a, row, shared, team);
    __syncthreads();
  }
}
