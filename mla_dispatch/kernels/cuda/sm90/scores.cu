#include "sm90/scores_wgmma.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1) scores(const __grid_constant__ Arguments a) { run_scores(a); }
