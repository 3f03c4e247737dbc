// Sparse attention for 8 or 16 heads a block, or 32 over an FP8 cache, on SM90.
//
// Tensor cores want more rows than so few heads can fill. Both products are therefore transposed: keys, then latent
// columns, are the rows, and the heads are the columns. FP8 is converted on its way into registers.
//
// A block stays on its SM and takes one share after another. Tiles go round a ring past three warpgroups: the loader
// gathers rows, the scorer turns them into weights, and the adder sums the weighted rows and stores the result.
#include "sm90/slim_adder.cuh"
#include "sm90/slim_loader.cuh"
#include "sm90/slim_scorer.cuh"

extern "C" __global__ void __launch_bounds__(384, 1) attend_slim(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *(Shared*)memory;
  const int role = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);
  if (threadIdx.x < STAGES) {
    StageState& state = shared.states[threadIdx.x];
    state.filled.initialize(WARPS), state.weighed.initialize(WARPS), state.emptied.initialize(WARPS);
    publish_to_async();
  }
  __syncthreads();
  if (role == 0) {
    grow_registers<232>();
    const Work work(args);
    follow_previous_kernel();
    run_scorer(work, shared);
  } else if (role == 1) {
    grow_registers<HEADS == 32 ? 216 : 192>();
    const Work work(args);
    follow_previous_kernel();
    run_adder(work, shared);
  } else {
    shrink_registers<HEADS == 32 ? 56 : 80>();
    const Work work(args);
    prefetch_slots(work);
    follow_previous_kernel();
    run_loader(work, shared);
  }
}
