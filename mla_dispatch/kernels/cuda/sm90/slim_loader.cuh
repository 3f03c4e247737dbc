// The warpgroup of attend_slim.cu that gathers rows.
#pragma once
#include "sm90/slim_ring.cuh"

// The slots of a few tiles, read together. Lane l has those of keys l and 32 + l.
struct Slots {
  static constexpr int TILES = Trimmer<1>::PERIOD;
  int2 of_tile[TILES];

  INLINE void load(const Work& work, int first) {
#pragma unroll
    for (int i = 0; i < TILES; ++i)
      of_tile[i] = {work.slot(first + i, threadIdx.x % 32), work.slot(first + i, 32 + threadIdx.x % 32)};
  }

  INLINE int2 pop() {
    const int2 first = of_tile[0];
#pragma unroll
    for (int i = 1; i < TILES; ++i) of_tile[i - 1] = of_tile[i];
    return first;
  }
};

// Gives each lane's key one of 32 rows of a tile.
//
// A copy asks L2 for a 128-byte line in one piece only if its source and its target lie alike in their lines. Keys
// start at eight places in a line, and so do the rows. Sorting both by that place, lowest bit first, pairs most of
// them exactly and the rest nearly. The page is left out, so that the order of the sums does not depend on it.
INLINE int matching_row(u32 place_in_page) {
  static_assert(!FP8 || V4 || PITCH % 128 == 16);
  const u32 place = place_in_page * (ROW_BYTES / 16);
  u32 before = (1u << threadIdx.x % 32) - 1;
#pragma unroll
  for (int bit = 4; bit; bit /= 2) {
    const u32 clear = __ballot_sync(ALL_LANES, !(place & bit));
    before = place & bit ? before | clear : before & clear;
  }
  return __brev(__popc(before)) >> 27;
}

// Two warps share each half of the tile.
INLINE void fetch_fp8_tile(const Pool& pool, Shared& shared, RingCursor cursor, int2 slots, bool last) {
  const int warp = warp_in_group(), lane = threadIdx.x % 32, slot = warp < 2 ? slots.x : slots.y;
  const bool any = __any_sync(ALL_LANES, pool.holds(slots.x) || pool.holds(slots.y));
  const int row = V4 ? lane : matching_row(pool.place_in_page(slot));
  const u32 valid = __reduce_or_sync(ALL_LANES, (u32)pool.holds(slot) << row);
  StageState& state = shared.states[cursor.stage];
  state.emptied.await(cursor.parity ^ 1);
  if (warp % 2 == 0 && lane == 0) ((u32*)&state.valid)[warp / 2] = valid, state.last = last;
  u8* target = shared.tiles[cursor.stage] + (warp / 2 * 32 + row) * PITCH;
  const bool copies = any && lane / 16 == warp % 2;
  if constexpr (V4) {
    if (copies) copy_footer(pool, target + USED_BYTES, slot);
    state.filled.arrive_with_copies(any ? KEYS / WARPS : 0);
  } else {
    state.filled.arrive(any ? KEYS / WARPS : 0);
  }
  if (copies) copy_row(pool, target, slot, state.filled);
  __syncwarp();
}

INLINE void fetch_bf16_tile(const Pool& pool, Shared& shared, RingCursor cursor, int2 slots, bool last) {
  const int thread = threadIdx.x % 128;
  const u64 valid = pool.held_keys(slots.x, slots.y);
  StageState& state = shared.states[cursor.stage];
  state.emptied.await(cursor.parity ^ 1);
  if (thread == 0) state.valid = valid, state.last = last;
#pragma unroll
  for (int pass = 0; pass < 4 && valid; ++pass) {
    const int key = 16 * pass + thread / 8, slot = __shfl_sync(ALL_LANES, pass < 2 ? slots.x : slots.y, key % 32);
    copy_to_panels<HEAD_DIM>(shared.tiles[cursor.stage], key, pool.row(slot), pool.holds(slot));
  }
  state.filled.arrive_with_copies();
}

INLINE void fetch_bf16_query(const Work& work, Shared& shared, RingCursor cursor) {
  const int head = threadIdx.x % 128 / 8;
  StageState& state = shared.states[cursor.stage];
  state.emptied.await(cursor.parity ^ 1);
  copy_query(shared.tiles[cursor.stage], work, head);
  state.filled.arrive_with_copies();
}

// Starts to read the slots from tile `first` on or, past this share's end, the next share's slots and query.
INLINE void look_ahead(Slots& slots, Work work, int first) {
  if (first >= work.tiles) {
    if (!work.advance()) return;
    first = 0;
    prefetch_query(work);
  }
  slots.load(work, first);
}

INLINE void run_loader(Work work, Shared& shared) {
  RingCursor cursor;
  Slots next;
  next.load(work, 0);
  do {
    if (!FP8) fetch_bf16_query(work, shared, cursor), cursor.advance();
    bool trimmed = false;
    Slots slots;
#pragma unroll 1
    for (int tile = 0; tile < work.tiles; ++tile, cursor.advance()) {
      const int in_group = tile % Slots::TILES;
      if (in_group == 0) slots = next;
      const Pool pool = work.pool(tile);
      const int2 held = slots.pop();
      const bool trims =
          !trimmed && shared.trimmer.trim(work, tile, pool.holds(held.x) || pool.holds(held.y), LOADER_BARRIER);
      trimmed |= trims;
      if (FP8) fetch_fp8_tile(pool, shared, cursor, held, tile + 1 == work.tiles);
      else fetch_bf16_tile(pool, shared, cursor, held, tile + 1 == work.tiles);
      if (in_group == 0 || trims) look_ahead(next, work, tile - in_group + Slots::TILES);
    }
  } while (work.advance());
}
