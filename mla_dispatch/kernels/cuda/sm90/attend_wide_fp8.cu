// Sparse attention over an FP8 cache for 64 heads a block, on Hopper's wgmma.
//
// Both products are transposed, so that the cache's rows are the operand that wgmma takes from registers. They stay FP8
// in shared memory, and become bf16 on their way out of it, which is exact only under power-of-two scales.
//
// A block stays on its SM and takes one share after another. Tiles go round a ring past four warpgroups: the loader
// gathers rows, the scorer turns them into weights, and two adders sum the weighted rows and store the result.
#include "sm90/wide_fp8_adder.cuh"
#include "sm90/wide_fp8_scorer.cuh"

// Two warps share each half of a tile.
INLINE void run_loader(const Work& work, Shared& shared) {
  const int warp = warp_in_group(), lane = threadIdx.x % 32;
  TileWalk walk(work);
  RingCursor cursor;
  for (bool more = true; more; cursor.advance()) {
    const Pool pool = walk.pool();
    const u64 valid = pool.held_keys(walk.low, walk.high);
    const bool last = walk.is_last(shared.trimmer, valid, LOADER_BARRIER);
    const int slot = warp < 2 ? walk.low : walk.high;
    StageState& state = shared.states[cursor.stage];
    state.emptied.await(cursor.parity ^ 1);
    if (threadIdx.x % 128 == 0) state.valid = valid, state.last = last;
    u8* target = shared.tiles[cursor.stage] + (warp / 2 * 32 + lane) * PITCH;
    const bool copies = valid && lane / 16 == warp % 2;
    if constexpr (V4) {
      if (copies) copy_footer(pool, target + USED_BYTES, slot);
      state.filled.arrive_with_copies(valid ? KEYS / WARPS : 0);
    } else {
      state.filled.arrive(valid ? KEYS / WARPS : 0);
    }
    more = walk.advance();
    if (copies) copy_row(shared_address(target), row_or_zeros(pool, slot), state.filled);
    __syncwarp();
  }
}

extern "C" __global__ void __launch_bounds__(512, 1) attend_wide_fp8(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *(Shared*)memory;
  const int role = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);
  if (threadIdx.x < STAGES) {
    StageState& state = shared.states[threadIdx.x];
    state.filled.initialize(WARPS), state.weighed.initialize(WARPS), state.emptied.initialize(ADDER_WARPS);
    publish_to_async();
  }
  __syncthreads();
  if (role == 0) {
    shrink_registers<104>();
    const Work work(args);
    follow_previous_kernel();
    if (is_wanted(args)) run_scorer(work, shared);
  } else if (role < 3) {
    grow_registers<184>();
    const Work work(args);
    follow_previous_kernel();
    if (is_wanted(args)) run_adder(work, shared);
  } else {
    shrink_registers<40>();
    const Work work(args);
    prefetch_slots(work);
    follow_previous_kernel();
    if (is_wanted(args)) run_loader(work, shared);
  }
}
