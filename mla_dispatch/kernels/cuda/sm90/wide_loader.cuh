// The warpgroups of attend_wide.cu that gather rows into bf16 tiles, a side each. Eight adjacent threads carry a row.
#pragma once
#include "sm90/wide_ring.cuh"

constexpr int PASSES = KEYS / 16;

INLINE int carried_key(int pass) { return 16 * pass + threadIdx.x % 128 / 8; }

// Goes through the tiles of all the block's shares.
struct TileWalk {
  Work work;
  int tile = 0, trimmed = false;
  int low, high;  // lane l has the slots of keys l and 32 + l

  INLINE TileWalk(const Work& first) : work(first) { read_slots(); }

  INLINE void read_slots() { low = work.slot(tile, threadIdx.x % 32), high = work.slot(tile, 32 + threadIdx.x % 32); }
  INLINE int carried(int pass) const { return __shfl_sync(ALL_LANES, pass < 2 ? low : high, carried_key(pass) % 32); }

  // Gives whether there was one more.
  INLINE bool advance() {
    if (++tile == work.tiles) {
      if (!work.advance()) return false;
      tile = 0, trimmed = false;
      if (threadIdx.x >= 384) prefetch_query(work);
    }
    read_slots();
    return true;
  }
};

#if FP8

INLINE u32 multiply_bf16(u32 a, u32 b) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Moving an e4m3's bits into a bf16 is faster than converting, and gives the value over this pair of 2^120.
constexpr u32 MOVED_UNIT = 0x7b807b80;

// Two bytes times `scale`. If FOLDED, that is already times MOVED_UNIT.
template <bool FOLDED, int SELECTOR>
INLINE u32 dequantize_pair(u32 bytes, u32 scale) {
  u32 pair;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(bytes), "n"(SELECTOR));  // each byte, sign-extended
  pair = pair << 4 & 0x87f087f0u;
  return multiply_bf16(FOLDED ? pair : multiply_bf16(pair, MOVED_UNIT), scale);
}

template <bool FOLDED>
INLINE uint4 dequantize(u32 low, u32 high, u32 scale) {
  return {dequantize_pair<FOLDED, 0x9180>(low, scale), dequantize_pair<FOLDED, 0xb3a2>(low, scale),
          dequantize_pair<FOLDED, 0x9180>(high, scale), dequantize_pair<FOLDED, 0xb3a2>(high, scale)};
}

// What a warp holds of one side of its 16 rows, between global and shared memory. A piece is 128 bytes of a row.
template <int SIDE>
struct Rows {
  static constexpr bool HAS_ROPE = ROPE && SIDE == (V4 ? RIGHT : LEFT);
  static constexpr bool IS_SHORT = V4 && SIDE == RIGHT;  // its second piece is one panel, and not two

  uint4 pieces[PASSES][2], rope[PASSES];
  u32 scales;  // a row's threads 2p and 2p + 1 have those of pass p: a piece's each, or under V4 the side's four

  INLINE void load(const Pool& pool, const TileWalk& walk) {
    const int part = threadIdx.x % 8;
    int scaled_slot = -1;
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const int slot = walk.carried(pass);
      const u8* row = pool.holds(slot) ? pool.row(slot) : (const u8*)zero_row;
      pieces[pass][0] = ((const uint4*)(row + 256 * SIDE))[part];
      if (IS_SHORT) *(uint2*)&pieces[pass][1] = ((const uint2*)(row + 384))[part];
      else pieces[pass][1] = ((const uint4*)(row + 256 * SIDE + 128))[part];
      if (HAS_ROPE) rope[pass] = ((const uint4*)(row + ROPE_OFFSET))[part];
      if (pass == part / 2) scaled_slot = slot;
    }
    const u8* source =
        V4 ? pool.footer(scaled_slot) + 4 * SIDE : pool.row(scaled_slot) + LATENT + 8 * SIDE + part % 2 * 4;
    scales = pool.holds(scaled_slot) ? *(const u32*)source : 0;
  }

  // Whether each is below 2^8, so that it can take MOVED_UNIT in.
  INLINE bool has_small_scales() const {
    const u32 large = V4 ? ((scales & 0x7f7f7f7f) + 0x79797979) & scales & 0x80808080 : (scales << 1) >= 135u << 24;
    return !__any_sync(ALL_LANES, large);
  }

  // As a pair of bf16.
  template <bool FOLDED>
  INLINE u32 scale(int pass, int piece) const {
    const auto folded = [](u32 pair) { return FOLDED ? multiply_bf16(pair, MOVED_UNIT) : pair; };
    if (!V4) return __shfl_sync(ALL_LANES, folded(__byte_perm(scales, 0, 0x3232)), 2 * pass + piece, 8);
    const int panel = 2 * piece + (IS_SHORT && piece ? 0 : threadIdx.x % 8 / 4);
    return folded(__byte_perm(__shfl_sync(ALL_LANES, scales, 2 * pass, 8), 0, 0x4040 + 0x101 * panel) << 7);
  }

  template <bool FOLDED>
  INLINE void store(u8* tile) const {
    const int part = threadIdx.x % 8, key = carried_key(0);
    const int swap = part / 4;  // two panels' threads write their halves in opposite order, on other banks
    u8* side = tile + SIDE * SIDE_PANELS * PANEL_BYTES;
    u8* first = side + swap * PANEL_BYTES + swizzled(key, part % 4 * 2 + swap);
    u8* second = side + swap * PANEL_BYTES + swizzled(key, part % 4 * 2 + 1 - swap);
#pragma unroll
    for (int pass = 0; pass < PASSES && HAS_ROPE; ++pass)
      *(uint4*)(tile + (PANELS - 1) * PANEL_BYTES + swizzled(key, part) + 16 * 128 * pass) = rope[pass];
#pragma unroll
    for (int i = 0; i < 2 * PASSES; ++i) {
      const int pass = i / 2, piece = i % 2, offset = 2 * piece * PANEL_BYTES + 16 * 128 * pass;
      const uint4 x = pieces[pass][piece];
      const u32 pair = scale<FOLDED>(pass, piece);
      if (IS_SHORT && piece) {
        *(uint4*)(side + swizzled(key, part) + offset) = dequantize<FOLDED>(x.x, x.y, pair);
      } else {
        *(uint4*)(first + offset) = dequantize<FOLDED>(swap ? x.z : x.x, swap ? x.w : x.y, pair);
        *(uint4*)(second + offset) = dequantize<FOLDED>(swap ? x.x : x.z, swap ? x.y : x.w, pair);
      }
    }
  }

  INLINE void fill(u8* tile) const {
    if (has_small_scales()) store<true>(tile);
    else store<false>(tile);
    publish_to_async();
  }
};

#else

// bf16 rows go straight to shared memory.
template <int SIDE>
struct Rows {
  const u8* rows[PASSES];
  bool held[PASSES];

  INLINE void load(const Pool& pool, const TileWalk& walk) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const int slot = walk.carried(pass);
      rows[pass] = pool.row(slot), held[pass] = pool.holds(slot);
    }
  }

  INLINE void fill(u8* tile) const {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const int key = carried_key(pass);
      copy_to_panels<256>(tile + SIDE * SIDE_PANELS * PANEL_BYTES, key, rows[pass] + 512 * SIDE, held[pass]);
      if (ROPE && SIDE == LEFT)
        copy_to_panels<64>(tile + (PANELS - 1) * PANEL_BYTES, key, rows[pass] + ROPE_OFFSET, held[pass]);
    }
    commit_copies();
    wait_for_copies<0>();
    publish_to_async();
  }
};

#endif

// Two threads ask L2 for a row's lines.
INLINE void prefetch_row(const Pool& pool, int slot) {
#pragma unroll
  for (int i = 0; i < 3; ++i) prefetch(pool.row(slot) + min(128 * (threadIdx.x % 128 / KEYS * 3 + i), USED_BYTES - 16));
}

template <int SIDE>
INLINE void run_loader(const Work& work, Shared& shared) {
  TileWalk walk(work);
  RingCursor cursor;
  // The side that has time to spare asks for rows two tiles ahead. In a large batch, such as a prompt, L2 has them.
  const bool prefetches = FP8 && !V4 && SIDE == RIGHT && work.args.shares <= 4 * gridDim.x;
  for (bool more = true; more; cursor.advance()) {
    const Pool pool = walk.work.pool(walk.tile);
    const u64 valid = pool.held_keys(walk.low, walk.high);
    if (!walk.trimmed) walk.trimmed = shared.trimmer.trim(walk.work, walk.tile, valid, LOADERS_BARRIER);
    const int last = walk.tile + 1 == walk.work.tiles;
    Rows<SIDE> rows;
    rows.load(pool, walk);
    const Pool later_pool = walk.work.pool(walk.tile + 2);
    const int later = prefetches ? walk.work.slot(walk.tile + 2, threadIdx.x % KEYS) : -1;
    more = walk.advance();
    StageState& state = shared.states[cursor.stage];
    state.emptied[SIDE].await(cursor.parity ^ 1);
    if (SIDE == LEFT && threadIdx.x % 128 == 0) state.valid = valid, state.last = last;
    if (valid) rows.fill(shared.tiles[cursor.stage][0]);
    state.filled[SIDE].arrive();
    if (prefetches && later_pool.holds(later)) prefetch_row(later_pool, later);
  }
}
