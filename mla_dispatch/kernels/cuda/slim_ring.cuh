// What the three warpgroups of attend_slim.cu share. The build also defines BLOCK_HEADS.
#pragma once
#include "rows.cuh"
#include "wgmma.cuh"

constexpr int HEADS = BLOCK_HEADS, KEYS = 64, WARPS = 4, SCALE_TILES = 4;
constexpr int OCTETS = HEADS / 8;
constexpr int HELD = HEADS / 4;          // heads a lane holds: two of each eight
constexpr int HEAD_PANEL = HEADS * 128;  // bytes: 64 columns of each head, swizzled

using Work = Share<HEADS, KEYS>;

// What goes round the ring with a tile.
struct Note {
  Signal filled, weighed, emptied;
  u64 valid;             // bit k: key k is in the cache
  float4 totals[HEADS];  // by warp. This, `tops` and `unit` come with a share's last tile
  float tops[HEADS];
  float unit;
  int rescale;  // whether what was summed before must be multiplied by `factors`
  float factors[HEADS];
};

struct Shared {
  u8 query[HEAD_DIM / 64][HEAD_PANEL];
  u8 weights[STAGES][SCALE_TILES][HEAD_PANEL];  // the probabilities, once times each tile's scales
  u8 tiles[STAGES][KEYS * PITCH];
  Note notes[STAGES];
  // The rest, like `query`, is the scorer's own.
  float4 best_by_warp[HEADS];
  uint4 scale_by_warp;
  float unscale[HEADS];
};
static_assert(FP8 && sizeof(Shared) <= SHARED_BYTES, "the launch gives too little shared memory");

INLINE int warp_in_group() { return threadIdx.x / 32 % WARPS; }
INLINE int held_head(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }

// One half of a panel, for each eight heads, as the B fragments of two steps.
INLINE void load_half_panel(u32 (&fragments)[OCTETS][4], const u8* panel, int half) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int octet = 0; octet < OCTETS; ++octet)
    load_fragments(fragments[octet], shared_address(panel) + swizzled(8 * octet + lane % 8, 4 * half + lane / 8));
}
