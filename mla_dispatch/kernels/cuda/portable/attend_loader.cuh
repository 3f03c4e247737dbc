// The warps of attend.cu that gather rows. Starting a copy stalls a warp while memory is busy, so they do nothing else.
#pragma once
#include "portable/attend_ring.cuh"

constexpr int LOADED_KEYS = KEYS / LOADER_WARPS;  // of a tile, by each warp
constexpr int SCANNED_TILES = 8;

INLINE int first_loaded_key() { return warp_number() % LOADER_WARPS * LOADED_KEYS; }
INLINE int loaded_key() { return first_loaded_key() + threadIdx.x % LOADED_KEYS; }

// Every branch of the loaders goes by this, so they stay in step even if the slots change under them.
INLINE bool any_loader(bool holds) {
  u32 any;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; bar.red.or.pred p, 2, %2, p; selp.b32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"((u32)holds), "n"(32 * LOADER_WARPS)
               : "memory");
  return any;
}

// Each lane gives the slot of its loaded_key. A slot outside the cache gives zeros.
#if WHOLE_ROWS

INLINE void copy_rows(Stage& stage, const Pool& pool, int slot, Signal& filled) {
  if (lane_number() == 0)
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(shared_address(&filled)), "n"(LOADED_KEYS * USED_BYTES)
                 : "memory");
  __syncwarp();
  const u8* row = row_or_zeros(pool, slot);
  if (lane_number() < LOADED_KEYS) copy_row(stage.address(0, loaded_key(), 0), row, filled);
}

#else

INLINE void copy_rows(Stage& stage, const Pool& pool, int slot, Signal& filled) {
  const u8* own_row = pool.row(slot);
  const u32 valid = __ballot_sync(ALL_LANES, pool.holds(slot));
  const int part = threadIdx.x % 8;  // eight adjacent lanes copy a row
#pragma unroll
  for (int turn = 0; turn < LOADED_KEYS / 4; ++turn) {
    const int owner = 4 * turn + lane_number() / 8, key = first_loaded_key() + owner;
    const bool held = valid >> owner & 1;
    const u8* source = (const u8*)__shfl_sync(ALL_LANES, (u64)own_row, owner) + 16 * part;
    asm("" : "+l"(source));  // or each line's offset is added to it in a register of its own
#pragma unroll
    for (int line = 0; line < LATENT_LINES; ++line)
      if (!V4 || 128 * line + 16 * part < LATENT)
        copy_or_zero(stage.address(line, key, part), source + 128 * line, held);
    if (ROPE) copy_or_zero(stage.address(LATENT_LINES, key, part), source + ROPE_OFFSET, held);
  }
#if FP8
  const u32 scales = shared_address(&stage.scales(loaded_key()));
  if (V4 && lane_number() < LOADED_KEYS) copy_8_or_zero(scales, pool.footer(slot), pool.holds(slot));
  if (!V4 && lane_number() < LOADED_KEYS) copy_or_zero(scales, own_row + LATENT, pool.holds(slot));
#endif
  filled.include_copies();
}

#endif

// The first tile from this one on that has a valid slot.
INLINE int skip_empty_tiles(const Work& work, int tile) {
#pragma unroll 1
  for (; tile < work.tiles; tile += SCANNED_TILES) {
    u32 found = 0;
#pragma unroll
    for (int i = 0; i < SCANNED_TILES; ++i) found |= work.pool(tile + i).holds(work.slot(tile + i, loaded_key())) << i;
    if (!any_loader(found)) continue;
    for (; !any_loader(found & 1); found >>= 1) ++tile;
    break;
  }
  return tile;
}

INLINE void run_loader(const Work& work, Shared& shared) {
  if (const int* address; OVERLAPS && work.find_slot(lane_number() / LOADED_KEYS, loaded_key(), address))
    prefetch(address);
  follow_previous_kernel();
  int slot = work.slot(0, loaded_key()), following = work.slot(1, loaded_key());
#pragma unroll 1
  for (int tile = 0, turn = 0;; ++tile, ++turn) {
    while (tile < work.tiles && !any_loader(work.pool(tile).holds(slot))) {
      tile = skip_empty_tiles(work, tile + 1);
      slot = work.slot(tile, loaded_key()), following = work.slot(tile + 1, loaded_key());
    }
    const Pool pool = work.pool(tile);
    const u32 valid = __ballot_sync(ALL_LANES, pool.holds(slot));
    // The next turn waits for this read. Started after the copies, it would end after them, and leave a stage idle.
    const int later = work.slot(tile + 2, loaded_key());
    StageState& state = shared.states[(u32)turn % STAGES];
    if (turn >= STAGES) state.emptied.await((u32)turn / STAGES % 2 ^ 1);
    if (lane_number() < LOADED_KEYS / 8)
      state.valid[first_loaded_key() / 8 + lane_number()] = valid >> 8 * lane_number();
    if (tile < work.tiles) copy_rows(shared.stages[(u32)turn % STAGES], pool, slot, state.filled);
    state.filled.arrive();
    if (tile >= work.tiles) break;
    slot = following, following = later;
  }
  commit_copies();
  wait_for_copies<0>();
}
