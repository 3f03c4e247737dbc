// Sparse attention for 64 heads a block, on Hopper's wgmma.
//
// A block stays on its SM and takes one share after another, with four warpgroups: two loaders gather rows into bf16
// tiles, the leader computes the softmax and the left side of the output, and the follower computes the right side.
// An FP8 row is exact in bf16 only under power-of-two scales.
#include "sm90/wide_loader.cuh"

// Whether the follower is let go on a tile only after the next one's logits, so that it works during their softmax.
// That frees its side too late for bf16 rows, which cannot wait in registers.
constexpr bool DEFERS = FP8;

using Sums = float[32][4];

INLINE int quad_in_group() { return threadIdx.x % 128 / 4; }
INLINE int held_head(int half) { return 16 * warp_in_group() + threadIdx.x % 32 / 4 + 8 * half; }

INLINE void fetch_query(const Work& work, Shared& shared) {
#pragma unroll 1
  for (int head = threadIdx.x / 8; head < HEADS; head += 16) copy_query(shared.query[0], work, head);
  commit_copies();
}

INLINE void add_logits(float (&logits)[8][4], const Shared& shared, int stage, int first_panel, int panels) {
  const u64 query = panel_descriptor(shared.query), keys = panel_descriptor(shared.tiles[stage]);
#pragma unroll
  for (int step = 4 * first_panel; step < 4 * (first_panel + panels); ++step) {
    const int offset = (step / 4 * PANEL_BYTES + step % 4 * 32) / 16;
    wgmma_rows(logits, query + offset, keys + offset);
  }
}

template <typename Weights, typename Meanwhile>
INLINE void add_values(Sums& sums, const Weights (&weights)[4], const u8* panels, Meanwhile meanwhile) {
  const u64 values = panel_descriptor(panels);
  wgmma_begin(sums);
#pragma unroll
  for (int i = 0; i < 8; ++i)
    wgmma_columns(sums + i % 2 * 16, weights[i / 2], values + (i % 2 * 2 * PANEL_BYTES + i / 2 * 16 * 128) / 16);
  meanwhile();
  wgmma_finish(sums);
}

// A warp's 16 heads pass through this side of the last tile, so that they leave in whole lines.
template <bool IS_PART>
INLINE void store_side_as(const Work& work, const Sums& sums, Conclusion conclusion, u8* panels, int side) {
  const int thread = thread_in_group_anew(), lane = thread % 32, first_head = thread / 32 * 16;
  float gains[2];
#pragma unroll
  for (int half = 0; half < 2; ++half)
    gains[half] = work.conclude(sums, half, first_head + lane / 4 + 8 * half, 2 * side, conclusion.norms[half],
                                conclusion.lse_log2[half]);
  barrier_wait(OWN_BARRIER + side, 1);
  if (first_head >= work.heads) return;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    u32 pairs[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float* values = sums[2 * i + j / 2] + j % 2 * 2;
      pairs[j] = pack_output<IS_PART>(values[0] * gains[j % 2], values[1] * gains[j % 2]);
    }
    store_fragments(panels + i / 4 * PANEL_BYTES + swizzled(first_head + lane % 16, i % 4 * 2 + lane / 16), pairs);
  }
  __syncwarp();
  const u32 head_stride = work.args.splits * (VALUE_DIM / 8);
  uint4* target = (uint4*)work.output(first_head) + 32 * side + lane;
#pragma unroll 1
  for (int head = first_head; head < first_head + 16; head += 8, target += 8 * head_stride) {
    uint4 chunks[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      chunks[i] = *(const uint4*)(panels + lane / 8 * PANEL_BYTES + head * 128 + swizzled(i, lane % 8));
#pragma unroll
    for (int i = 0; i < 8; ++i) store_if(head + i < work.heads, target + i * head_stride, chunks[i]);
  }
}

INLINE void store_side(const Work& work, const Sums& sums, Conclusion conclusion, u8* panels, int side) {
  if (work.is_part()) store_side_as<true>(work, sums, conclusion, panels, side);
  else store_side_as<false>(work, sums, conclusion, panels, side);
}

INLINE void run_leader(Work work, Shared& shared) {
  const int thread = threadIdx.x;
  RingCursor cursor;
  fetch_query(work, shared);
  for (bool more = true; more;) {
    Sums sums = {};
    RunningSoftmax softmax[2];
    const float sinks[2] = {work.sink(held_head(0)), work.sink(held_head(1))};
    wait_for_copies<0>();
    publish_to_async();
    barrier_wait(OWN_BARRIER + LEFT, 1);

    for (bool follower_waits = false;; follower_waits = DEFERS, cursor.advance()) {
      StageState& state = shared.states[cursor.stage];
      state.filled[LEFT].await(cursor.parity);
      const u64 valid = state.valid;
      const bool last = state.last;
      Handover handover = {{1, 1}, valid != 0, last};
      if (valid) {
        float logits[8][4] = {};
        wgmma_begin(logits);
        add_logits(logits, shared, cursor.stage, 0, SIDE_PANELS);
        add_logits(logits, shared, cursor.stage, 2 * SIDE_PANELS, PANELS - 2 * SIDE_PANELS);
        state.filled[RIGHT].await(cursor.parity);
        wgmma_fence();
        add_logits(logits, shared, cursor.stage, SIDE_PANELS, SIDE_PANELS);
        if (follower_waits) barrier_arrive(WEIGHTS_READY, 2);
        wgmma_finish(logits);
        mask_logits(logits, valid, thread);
#pragma unroll
        for (int half = 0; half < 2; ++half)
          handover.factors[half] = softmax[half].update(logits, half, work.args.scale_log2);
        u32 weights[4][4];
#pragma unroll
        for (int i = 0; i < 16; ++i)
          weights[i / 4][i % 4] = pack_bf16(logits[i / 2][i % 2 * 2], logits[i / 2][i % 2 * 2 + 1]);
        rescale(sums, handover.factors[0], handover.factors[1]);

        barrier_wait(WEIGHTS_TAKEN, 2);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          store_fragments(shared.weights + swizzled(thread / 32 * 16 + thread % 16, 2 * i + thread / 16 % 2),
                          weights[i]);
        if (thread % 4 == 0) shared.handovers[quad_in_group()] = handover;
        if (last || !DEFERS) publish_to_async(), barrier_arrive(WEIGHTS_READY, 2);
        add_values(sums, weights, shared.tiles[cursor.stage][0], [] {
          if (DEFERS) publish_to_async();
        });
      } else {
        if (follower_waits) barrier_arrive(WEIGHTS_READY, 2);
        state.filled[RIGHT].await(cursor.parity);
        barrier_wait(WEIGHTS_TAKEN, 2);
        if (thread % 4 == 0) shared.handovers[quad_in_group()] = handover;
        if (last || !DEFERS) barrier_arrive(WEIGHTS_READY, 2);
      }
      if (last) break;
      state.emptied[LEFT].arrive();
    }

    Conclusion conclusion;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      conclusion.norms[half] = softmax[half].finish(sinks[half], conclusion.lse_log2[half]);
    if (thread % 4 == 0) shared.conclusions[quad_in_group()] = conclusion;
    barrier_arrive(CONCLUDED, 2);
    const Work done = work;
    more = work.advance();
    if (more) fetch_query(work, shared);
    store_side(done, sums, conclusion, shared.tiles[cursor.stage][0], LEFT);
    shared.states[cursor.stage].emptied[LEFT].arrive();
    cursor.advance();
  }
  barrier_wait(WEIGHTS_TAKEN, 2);
}

INLINE void run_follower(Work work, Shared& shared) {
  RingCursor cursor;
  barrier_arrive(WEIGHTS_TAKEN, 2);
  do {
    Sums sums = {};
    for (;; cursor.advance()) {
      barrier_wait(WEIGHTS_READY, 2);
      const Handover handover = shared.handovers[quad_in_group()];
      if (__any_sync(ALL_LANES, handover.has_keys)) {
        rescale(sums, handover.factors[0], handover.factors[1]);
        const u64 panel = panel_descriptor(shared.weights), weights[4] = {panel, panel + 2, panel + 4, panel + 6};
        add_values(sums, weights, shared.tiles[cursor.stage][SIDE_PANELS], [] {});
      }
      if (__any_sync(ALL_LANES, handover.last)) break;  // the vote shows the compiler that all lanes agree
      barrier_arrive(WEIGHTS_TAKEN, 2);
      shared.states[cursor.stage].emptied[RIGHT].arrive();
    }
    barrier_wait(CONCLUDED, 2);
    const Conclusion conclusion = shared.conclusions[quad_in_group()];
    barrier_arrive(WEIGHTS_TAKEN, 2);
    store_side(work, sums, conclusion, shared.tiles[cursor.stage][SIDE_PANELS], RIGHT);
    shared.states[cursor.stage].emptied[RIGHT].arrive();
    cursor.advance();
  } while (work.advance());
}

extern "C" __global__ void __launch_bounds__(512, 1) attend_wide(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *(Shared*)memory;
  const int role = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);
  if (threadIdx.x < 2 * STAGES) {
    StageState& state = shared.states[threadIdx.x / 2];
    state.filled[threadIdx.x % 2].initialize(WARPS), state.emptied[threadIdx.x % 2].initialize(WARPS);
  }
  __syncthreads();
  if (role == 0) {
    grow_registers<FP8 ? 200 : 224>();
    const Work work(args);
    follow_previous_kernel();
    run_leader(work, shared);
  } else if (role == 1) {
    grow_registers<160>();
    const Work work(args);
    follow_previous_kernel();
    run_follower(work, shared);
  } else if (role == 2) {
    shrink_registers<!FP8 ? 64 : V4 ? 72 : 80>();
    const Work work(args);
    prefetch_slots(work);
    follow_previous_kernel();
    run_loader<LEFT>(work, shared);
  } else {
    shrink_registers<!FP8 ? 64 : V4 ? 80 : 72>();
    const Work work(args);
    follow_previous_kernel();
    run_loader<RIGHT>(work, shared);
  }
}
