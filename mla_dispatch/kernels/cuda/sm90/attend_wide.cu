// Sparse attention over a bf16 cache for 64 heads a block, on Hopper's wgmma.
//
// A block stays on its SM and takes one share after another, with three warpgroups: the loader gathers rows into
// tiles, the leader computes the softmax and the left side of the output, and the follower computes the right side.
#include "sm90/wide_loader.cuh"
#include "sm90/wide_wgmma.cuh"

constexpr int HELD_PANELS = 2;
constexpr int KEY_STEP = 16 * 128 / 16;  // what moves a descriptor of values by 16 keys

using Logits = float[8][4];
using Weights = u32[4][4];
using Sums = float[32][4];

INLINE int quad_in_group() { return threadIdx.x % 128 / 4; }
INLINE int held_head(int half) { return 16 * warp_in_group() + threadIdx.x % 32 / 4 + 8 * half; }

struct Query {
  u32 held[4 * HELD_PANELS][4];

  INLINE Query(const Shared& shared) {
    const int thread = thread_in_group_anew();
    wait_for_copies<0>();
    publish_to_async();
    barrier_wait(OWN_BARRIER + LEFT, 1);
#pragma unroll
    for (int step = 0; step < 4 * HELD_PANELS; ++step)
      load_fragments(held[step], shared_address(shared.query[step / 4]) +
                                     swizzled(thread / 32 * 16 + thread % 16, step % 4 * 2 + thread / 16 % 2));
  }

  INLINE void add_logits(Logits& logits, const Shared& shared, int stage, int first_panel, int panels) const {
    const u64 query = panel_descriptor(shared.query), keys = panel_descriptor(shared.tiles[stage]);
#pragma unroll
    for (int step = 4 * first_panel; step < 4 * (first_panel + panels); ++step) {
      const int offset = (step / 4 * PANEL_BYTES + step % 4 * 32) / 16;
      if (step < 4 * HELD_PANELS) wgmma_rows(logits, held[step], keys + offset);
      else wgmma_rows(logits, query + offset, keys + offset);
    }
  }
};

// The left side is scored while the right may still be on its way.
INLINE void find_logits(Logits& logits, const Query& query, Shared& shared, RingCursor cursor) {
  publish_to_async();
  wgmma_begin(logits);
  query.add_logits(logits, shared, cursor.stage, 0, SIDE_PANELS);
  query.add_logits(logits, shared, cursor.stage, 2 * SIDE_PANELS, PANELS - 2 * SIDE_PANELS);
  shared.states[cursor.stage].filled[RIGHT].await(cursor.parity);
  publish_to_async();
  wgmma_fence();
  query.add_logits(logits, shared, cursor.stage, SIDE_PANELS, SIDE_PANELS);
  wgmma_finish(logits);
}

INLINE float largest_logit(const Logits& logits, int half) {
  float even = logits[0][2 * half], odd = logits[0][2 * half + 1];
#pragma unroll
  for (int i = 1; i < 8; ++i) even = fmaxf(even, logits[i][2 * half]), odd = fmaxf(odd, logits[i][2 * half + 1]);
  return quad_max(fmaxf(even, odd));
}

// Weighs 16 keys at a time, while the tensor cores sum the values of those before. It does not wait for the last.
INLINE void weigh_and_sum(Sums& sums, Weights& weights, Logits& logits, RunningSoftmax (&softmax)[2], float scale_log2,
                          u64 values) {
  pin(sums);
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    if (step) keep_order();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float* pair = logits[2 * step + i / 2] + i % 2 * 2;
      asm volatile("" : "+f"(pair[0]), "+f"(pair[1]));
      const float even = softmax[i % 2].weigh(pair[0], scale_log2), odd = softmax[i % 2].weigh(pair[1], scale_log2);
      weights[step][i] = pack_bf16(even, odd);
    }
    pin_operand(weights[step]);
    wgmma_fence();
    wgmma_side(sums, weights[step], values + step * KEY_STEP);
  }
}

INLINE void hand_over(Shared& shared, const Handover& handover) {
  if (threadIdx.x % 4 == 0) shared.handovers[quad_in_group()] = handover;
  publish_to_async();
  barrier_arrive(WEIGHTS_READY, 2);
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
  const float scale_log2 = work.args.scale_log2;
  RingCursor cursor;
  fetch_query(work, shared.query[0]);
  for (bool more = true; more;) {
    Sums sums = {};
    RunningSoftmax softmax[2];
    const float sinks[2] = {work.sink(held_head(0)), work.sink(held_head(1))};
    const Query query(shared);

    for (;; cursor.advance()) {
      StageState& state = shared.states[cursor.stage];
      state.filled[LEFT].await(cursor.parity);
      const u64 valid = state.valid;
      const bool last = state.last;
      if (valid) {
        Logits logits = {};
        find_logits(logits, query, shared, cursor);
        mask_logits(logits, valid, thread);
        const float first = softmax[0].raise(largest_logit(logits, 0), scale_log2);
        const float second = softmax[1].raise(largest_logit(logits, 1), scale_log2);
        rescale(sums, first, second);
        Weights weights;
        weigh_and_sum(sums, weights, logits, softmax, scale_log2, panel_descriptor(shared.tiles[cursor.stage]));
        barrier_wait(WEIGHTS_TAKEN, 2);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          store_fragments(shared.weights + swizzled(thread / 32 * 16 + thread % 16, 2 * i + thread / 16 % 2),
                          weights[i]);
        hand_over(shared, {{first, second}, true, last});
        wgmma_finish(sums);
      } else {
        state.filled[RIGHT].await(cursor.parity);
        barrier_wait(WEIGHTS_TAKEN, 2);
        hand_over(shared, {{1, 1}, false, last});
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
    if (more) fetch_query(work, shared.query[0]);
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
        const u64 weights = panel_descriptor(shared.weights);
        const u64 values = panel_descriptor(shared.tiles[cursor.stage][SIDE_PANELS]);
        wgmma_begin(sums);
#pragma unroll
        for (int step = 0; step < 4; ++step) wgmma_side(sums, weights + 2 * step, values + step * KEY_STEP);
        wgmma_finish(sums);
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

extern "C" __global__ void __launch_bounds__(384, 1) attend_wide(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *(Shared*)memory;
  const int role = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);
  if (threadIdx.x < 2 * STAGES) {
    StageState& state = shared.states[threadIdx.x / 2];
    state.filled[threadIdx.x % 2].initialize(WARPS), state.emptied[threadIdx.x % 2].initialize(WARPS);
  }
  const Work work(args);
  if (role == 2) prefetch_slots(work);
  __syncthreads();
  follow_previous_kernel();
  if (role == 0) {
    grow_registers<240>();
    if (is_wanted(args)) run_leader(work, shared);
  } else if (role == 1) {
    shrink_registers<160>();
    if (is_wanted(args)) run_follower(work, shared);
  } else {
    shrink_registers<104>();
    const TileWalk walk(work);
    if (is_wanted(args)) run_loader(walk, shared);
  }
}
