// How a team of attend.cu gathers its rows. The build also defines BLOCK_HEADS.
#pragma once
#include "common/rows.cuh"

constexpr int HEADS = BLOCK_HEADS, HALVES = HEADS / 8;  // a fragment has room for two halves of eight heads
constexpr int TEAMS = 2, WARPS = 4, TEAM_THREADS = 32 * WARPS;
constexpr int KEYS = FP8 ? 32 : 16, GROUPS = KEYS / 16;  // of one team's part of a tile

// Rows are cut into lines of 128 bytes. A panel is the same line of every key, swizzled.
constexpr int PANEL_BYTES = KEYS * 128;
constexpr int LATENT_PANELS = FP8 ? 4 : 8;

using Work = Share<HEADS, TEAMS * KEYS>;

struct alignas(128) Stage {
  u8 panels[LATENT_PANELS + ROPE][PANEL_BYTES];
#if FP8
  u8 scales[KEYS][16];
#endif
};

INLINE int team() { return threadIdx.x / TEAM_THREADS; }
INLINE int warp_in_team() { return threadIdx.x / 32 % WARPS; }
INLINE void team_sync() { asm volatile("bar.sync %0, %1;" ::"r"(1 + team()), "n"(TEAM_THREADS) : "memory"); }

// Gives each lane its key's slot, tile after tile. Reading several at once lets a run of empty tiles pass quickly.
struct SlotQueue {
  static constexpr int TILES = 4;
  int ready[TILES], arriving[TILES];

  static INLINE int key() { return team() * KEYS + threadIdx.x % KEYS; }

  static INLINE void prefetch_first(const Work& work) {
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile)
      if (const int* address; work.find_slot(tile, key(), address)) prefetch(address);
  }

  INLINE void load(const Work& work, int first) {
#pragma unroll
    for (int i = 0; i < TILES; ++i) arriving[i] = work.slot(first + i, key());
  }

  INLINE int pop(u32 tile) {
    if (tile % TILES == 0) {
#pragma unroll
      for (int i = 0; i < TILES; ++i) ready[i] = arriving[i];
    }
    const int slot = ready[0];
#pragma unroll
    for (int i = 1; i < TILES; ++i) ready[i - 1] = ready[i];
    return slot;
  }

  INLINE void look_ahead(const Work& work, u32 tile) {
    if (tile % TILES == 1 && tile - 1 + TILES < work.tiles) load(work, tile - 1 + TILES);
  }
};

// Eight adjacent threads copy a row. A slot outside the cache gives zeros.
INLINE void copy_rows(Stage& stage, const Pool& pool, int slot, u32 valid) {
  const int thread = threadIdx.x % TEAM_THREADS, part = thread % 8;
  const u8* own_row = pool.row(slot);
#pragma unroll
  for (int group = 0; group < GROUPS; ++group) {
    const int key = 16 * group + thread / 8;
    const u8* source = (const u8*)__shfl_sync(ALL_LANES, (u64)own_row, key) + 16 * part;
    const u32 target = shared_address(stage.panels) + swizzled(key, part);
    const bool held = valid >> key & 1;
#pragma unroll
    for (int line = 0; line < LATENT_PANELS; ++line)
      if (!V4 || 128 * line + 16 * part < LATENT) copy_or_zero(target + line * PANEL_BYTES, source + 128 * line, held);
    if (ROPE) copy_or_zero(target + LATENT_PANELS * PANEL_BYTES, source + ROPE_OFFSET, held);
  }
#if FP8
  if (thread / 32 != thread % 32 / 8) return;  // each warp takes the scales of eight keys
  const u32 target = shared_address(stage.scales[thread % 32]);
  if (V4) copy_8_or_zero(target, pool.footer(slot), pool.holds(slot));
  else copy_or_zero(target, own_row + LATENT, pool.holds(slot));
#endif
}

// A team's tiles on their way from memory.
struct Ring {
  SlotQueue slots;
  u32 valid[STAGES] = {};  // oldest first; bit k: key k is in the cache

  // Starts the copy of the next tile.
  INLINE void fill(const Work& work, Stage& stage, int tile) {
#pragma unroll
    for (int i = 1; i < STAGES; ++i) valid[i - 1] = valid[i];
    u32& held = valid[STAGES - 1] = 0;
    if (tile < work.tiles) {
      const int slot = slots.pop(tile);
      const Pool pool = work.pool(tile);
      held = __ballot_sync(ALL_LANES, pool.holds(slot));
      if (held) copy_rows(stage, pool, slot, held);
      slots.look_ahead(work, tile);
    }
    commit_copies();
  }
};
