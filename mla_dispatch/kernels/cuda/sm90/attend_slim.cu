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
  const u32 base = shared_address(memory);  // as `settled`, but into a uniform register
  Shared& shared = *(Shared*)(SPARE_REGISTERS ? __cvta_shared_to_generic(__reduce_max_sync(ALL_LANES, base)) : memory);
  const Work work(args);
  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  if (is_elected()) {  // in all warps, since one would set up its lanes' barriers in turn
    for (u32 i = warp; i < StageState::BARRIERS * STAGES; i += 3 * WARPS)
      (&shared.states[i / StageState::BARRIERS].filled)[i % StageState::BARRIERS].initialize(WARPS);
    shared.may_read = false;
    publish_to_async();
  }
  if (warp >= 2 * WARPS) {
    shrink_registers<HEADS == 32 ? 56 : 80>();
    const SlotPair first_slots(work, 0);
    warm_up(work, first_slots);
    barrier_wait(START_BARRIER, 3);
    run_loader(work, shared, first_slots);
  } else if (warp >= WARPS) {
    barrier_wait(START_BARRIER, 3);
    grow_registers<HEADS == 32 ? 216 : 184>();
    watch_slots(work, shared);
    run_adder(work, shared);
  } else {
    prefetch_query(work);
    barrier_wait(START_BARRIER, 3);
    grow_registers<HEADS == 32 ? 232 : 240>();
    run_scorer(work, shared);
  }
}
