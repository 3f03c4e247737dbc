// Sparse attention for 8 or 16 heads a block, on mma.sync, within 99 KiB of shared memory.
//
// Four warps gather tiles of rows into a ring. Eight others share each tile in three ways, with a barrier between them:
// by keys and columns for the logits, by heads for the softmax, and by columns for the sums. Both products are
// transposed, so no head is padding. The values wait in registers, so a stage spends most of its time being filled.
#include "portable/attend_loader.cuh"
#include "portable/attend_sums.cuh"

INLINE void run_products(const Work& work, Shared& shared) {
  const QuerySource source(work);
  if (OVERLAPS) source.warm();
  follow_previous_kernel();
  const Query query(source);
  const float sink = work.sink(PairSoftmax::finished_head());
  const bool weighs = HEAD_PAIRS == WARPS || warp_number() < HEAD_PAIRS;
  PairSoftmax softmax;
  Sums sums;
#pragma unroll 1
  for (u32 turn = 0;; ++turn) {
    const Stage& stage = shared.stages[turn % STAGES];
    StageState& state = shared.states[turn % STAGES];
    state.filled.await(turn / STAGES % 2);
    const u64 valid = state.valid_keys();
    if (!__any_sync(ALL_LANES, valid != 0)) break;
    const KeyScales scales(stage);
    Logits logits = {};
    query.add_logits(logits, stage);
    const Values values(stage);
    if (values.are_held()) state.emptied.arrive();
    if (turn) sync_warps();  // the last tile's weights have been read
    publish_logits(logits, shared);
    sync_warps();
    if (weighs) softmax.publish_weights(shared, scales, valid >> 2 * lane_number(), work.args.scale_log2);
    sync_warps();
    sums.add(Weights(shared), values);
    if (!values.are_held()) state.emptied.arrive();
  }

  if (weighs) softmax.publish_norms(shared, sink);
  if (work.is_part()) sums.publish_range(shared);
  sync_warps();
  if (work.is_part()) sums.store<true>(work, shared);
  else sums.store<false>(work, shared);
  if (const int head = threadIdx.x / QUARTERS, quarter = threadIdx.x % QUARTERS; head < HEADS) {
    const float unscale = work.is_part() ? quarter_range(shared, quarter, head).unscale() : 1;
    work.summarize(head, quarter, {shared.lses_log2[head], unscale * shared.norms[head]});
  }
}

extern "C" __global__ void __launch_bounds__(32 * (WARPS + LOADER_WARPS), 1)
    attend(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(128) u8 memory[];
  Shared& shared = *(Shared*)memory;
  if (threadIdx.x < STAGES) {
    shared.states[threadIdx.x].filled.initialize(LOADER_WARPS), shared.states[threadIdx.x].emptied.initialize(WARPS);
    if (WHOLE_ROWS) publish_to_async();
  }
  const Work work(args);
  __syncthreads();
  if (__shfl_sync(ALL_LANES, warp_number(), 0) < WARPS) run_products(work, shared);
  else run_loader(work, shared);
}
