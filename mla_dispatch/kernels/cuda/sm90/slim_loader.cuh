// The warpgroup of attend_slim.cu that gathers rows.
//
// It works on four tiles at a time. Each warp lists the addresses of one of them, and then copies a quarter of each.
#pragma once
#include "sm90/slim_ring.cuh"

// Where the slots of this warp's tile are. Lane l has those of keys l and 32 + l.
struct SlotPair {
  const int* address;
  bool exists[2];

  INLINE SlotPair(const Work& work, int first) {
    const int tile = first + warp_in_group(), lane = threadIdx.x % 32;
    exists[1] = work.find_slot(tile, 32 + lane, address), exists[0] = work.find_slot(tile, lane, address);
  }

  INLINE int2 read() const { return {exists[0] ? address[0] : -1, exists[1] ? address[32] : -1}; }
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

INLINE void list_rows(RowList& list, const Pool& pool, int2 slots) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int slot = half ? slots.y : slots.x;
    const int row = FP8 && !V4 ? matching_row(pool.place_in_page(slot)) : threadIdx.x % 32;
    const u8* source = pool.row(slot);
    asm("" : "+l"(source));  // spares a branch
    list.sources[32 * half + row] = pool.holds(slot) ? source : (const u8*)zero_row;
    if constexpr (V4) list.slots[32 * half + row] = slot;
    list.valid[half] = __reduce_or_sync(ALL_LANES, (u32)pool.holds(slot) << row);
  }
}

INLINE void copy_fp8_rows(const RowList& list, const Pool& pool, u8* tile, Mbarrier& filled) {
  constexpr int ROWS = KEYS / WARPS, AT_ONCE = 8;
  const int first = ROWS * __shfl_sync(ALL_LANES, warp_in_group(), 0), key = first + threadIdx.x % 32;
  if constexpr (V4) {
    if (key < first + ROWS) copy_footer(pool, tile + key * PITCH + USED_BYTES, list.slots[key]);
    filled.arrive_with_copies(ROWS);
  } else {
    filled.arrive(ROWS);
  }
  // The copy engine takes one row at a time. With a row in each lane, the warp would go round a slow loop.
  if (is_elected()) {
#pragma unroll
    for (int row = first; row < first + ROWS; row += AT_ONCE) {
      struct alignas(16) Sources {
        const u8* of[AT_ONCE];
      } const sources = *(const Sources*)&list.sources[row];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) copy_row(shared_address(tile) + (row + i) * PITCH, sources.of[i], filled);
    }
  }
  __syncwarp();
}

INLINE void copy_bf16_rows(const RowList& list, u8* tile, Mbarrier& filled) {
#pragma unroll
  for (int pass = 0; pass < 4; ++pass) {
    const int key = 16 * pass + threadIdx.x % 128 / 8;
    copy_to_panels<HEAD_DIM>(tile, key, list.sources[key], list.sources[key] != (const u8*)zero_row);
  }
  filled.arrive_with_copies();
}

INLINE void fetch_bf16_query(const Work& work, Shared& shared, RingCursor cursor) {
  const int head = threadIdx.x % 128 / 8;
  StageState& state = shared.states[cursor.stage];
  state.emptied.await(cursor.parity ^ 1);
  copy_query(shared.tiles[cursor.stage], work, head);
  state.filled.arrive_with_copies();
}

// Starts to read the slots from tile `first` on or, past this share's end, the next share's slots and query.
INLINE void look_ahead(int2& slots, Work work, int first) {
  if (first >= work.tiles) {
    if (!work.advance()) return;
    first = 0;
    prefetch_query(work);
  }
  slots = SlotPair(work, first).read();
}

// A top-k writes its slots well before the GPU reports that it has ended. Until then, this brings the rows of the first
// two tiles to L2 as their slots appear. Nothing that it reads goes into a result.
INLINE void watch_slots(const Work& work, const Shared& shared) {
  const int tile = threadIdx.x % 128 / KEYS;
  const Pool pool = work.pool(tile);
  const int* address;
  const bool exists = work.find_slot(tile, threadIdx.x % KEYS, address);
  const auto read = [&] { return exists ? *(const volatile int*)address : -1; };
  for (int seen = read(); !__any_sync(ALL_LANES, shared.may_read);) {
    const int slot = read();
    if (slot != seen && pool.holds(slot)) {
#pragma unroll
      for (int at = 0; at < USED_BYTES; at += 128) prefetch(pool.row(slot) + at);
    }
    seen = slot;
  }
}

// A layer that reuses another's selection finds the slots gone from L2, and a constant is slow the first time that it
// is read. Neither has to wait for the kernel before this one.
INLINE void warm_up(const Work& work, const SlotPair& slots) {
  if (slots.exists[0]) prefetch(slots.address);
  if (slots.exists[1]) prefetch(slots.address + 32);
  // By one thread: requests that many make for the same line hold up the first rows.
  if (threadIdx.x == 256) prefetch(work.pool(0).row(0)), prefetch(zero_row);
}

INLINE void run_loader(Work work, Shared& shared, const SlotPair& first_slots) {
  follow_previous_kernel();
  int2 slots = first_slots.read();
  shared.may_read = true;

  // Two tiles on their way keep the memory busy. With more, each comes later, and more are left to work on at the end.
  RingCursor cursor, behind = {STAGES - 2, 1};
  do {
    if (!FP8) fetch_bf16_query(work, shared, cursor), cursor.advance(), behind.advance();
    bool trimmed = false;
    for (int first = 0; first < work.tiles; first += WARPS) {
      list_rows(shared.lists[warp_in_group()], work.pool(first + warp_in_group()), slots);
      barrier_wait(LOADER_BARRIER, 1);
      const int end = min(first + WARPS, work.tiles);
#pragma unroll 1
      for (int tile = first; tile < end; ++tile, cursor.advance(), behind.advance()) {
        const RowList& list = shared.lists[tile - first];
        TileNote note = {{list.valid[0], list.valid[1]}};
        if (tile + 1 == end) {
          trimmed = trimmed || shared.trimmer.trim(work, tile, note.has_keys(), LOADER_BARRIER);
          look_ahead(slots, work, first + WARPS);
        }
        note.last = tile + 1 == work.tiles;
        StageState& state = shared.states[cursor.stage];
        state.emptied.await(cursor.parity ^ 1);
        shared.states[behind.stage].filled.await(behind.parity);
        if (threadIdx.x % 128 == 0) state.note = note;
        if (!note.has_keys()) state.filled.arrive();
        else if (FP8) copy_fp8_rows(list, work.pool(tile), shared.tiles[cursor.stage], state.filled);
        else copy_bf16_rows(list, shared.tiles[cursor.stage], state.filled);
      }
      barrier_wait(LOADER_BARRIER, 1);
    }
  } while (work.advance());
}
