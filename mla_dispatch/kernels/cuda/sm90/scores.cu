#include "sm90/scores_wgmma.cuh"

// Two warpgroups leave half of the registers to the top-k.
extern "C" __global__ void __launch_bounds__(THREADS, WARPGROUPS == 2 ? 2 : 1)
    scores(const __grid_constant__ Arguments a) {
  run_scores(a);
}
