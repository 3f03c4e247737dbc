// The warpgroup of attend_wide.cu that gathers rows into tiles. It does not wait for its copies.
//
// Every instruction here takes issue slots from the products, so a row's address is worked out only once.
#pragma once
#include "sm90/wide_ring.cuh"

constexpr int PASSES = 4, PASS_BYTES = 8 * 128;

// Eight adjacent threads carry a row. Their passes are eight rows apart, and so have the same swizzle.
INLINE int carried_key(int pass) { return threadIdx.x % 128 / 64 * 32 + threadIdx.x % 64 / 8 + 8 * pass; }

// Of eight adjacent threads, 2p gives the `row` of pass p.
template <int SIDE>
INLINE void copy_side(u8* panels, const u8* row, u64 valid) {
  const u32 first = shared_address(panels) + swizzled(carried_key(0), threadIdx.x % 8), held = valid >> carried_key(0);
#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass) {
    const u8* source = (const u8*)__shfl_sync(ALL_LANES, (u64)row, 2 * pass, 8) + threadIdx.x % 8 * 16;
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel)
      if (panel / SIDE_PANELS % 2 == SIDE)
        copy_chunk(first + panel * PANEL_BYTES + pass * PASS_BYTES, source + 128 * panel, held >> 8 * pass & 1);
  }
}

INLINE void run_loader(TileWalk walk, Shared& shared) {
  RingCursor cursor;
  for (bool more = true; more; cursor.advance()) {
    const u64 valid = walk.pool().held_keys(walk.low, walk.high);
    const bool last = walk.is_last(shared.trimmer, valid, LOADER_BARRIER);
    const int slots = warp_in_group() < 2 ? walk.low : walk.high;
    const u8* row = walk.pool().row(__shfl_sync(ALL_LANES, slots, carried_key(threadIdx.x % 8 / 2)));
    more = walk.advance();
    StageState& state = shared.states[cursor.stage];
    state.emptied[LEFT].await(cursor.parity ^ 1);
    if (threadIdx.x % 128 == 0) state.valid = valid, state.last = last;
    if (valid) copy_side<LEFT>(shared.tiles[cursor.stage][0], row, valid);
    state.filled[LEFT].arrive_with_copies();
    state.emptied[RIGHT].await(cursor.parity ^ 1);
    if (valid) copy_side<RIGHT>(shared.tiles[cursor.stage][0], row, valid);
    state.filled[RIGHT].arrive_with_copies();
  }
}
