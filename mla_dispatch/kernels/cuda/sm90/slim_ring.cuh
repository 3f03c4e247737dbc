// What the three warpgroups of attend_slim.cu share. The build also defines BLOCK_HEADS.
#pragma once
#include "sm90/gather.cuh"

constexpr int HEADS = BLOCK_HEADS;
constexpr int SCALE_TILES = V4 ? 7 : FP8 ? 4 : 1;  // a bf16 row counts as one, whose scale is not used
constexpr int WEIGHT_PANELS = SCALE_TILES + V4;    // V4's RoPE columns have their own, in bf16
constexpr int OCTETS = HEADS / 8;
constexpr int HELD = HEADS / 4;          // heads a lane holds: two of each eight
constexpr int HEAD_PANEL = HEADS * 128;  // bytes: 64 columns of each head, swizzled

// FP8 rows lie PITCH apart. bf16 rows all start on a 128-byte line, and padding would double their requests to L2,
// so they are swizzled into panels.
constexpr int TILE_BYTES = KEYS * (FP8 ? PITCH : USED_BYTES);

constexpr int SCORER_BARRIER = 1, LOADER_BARRIER = 2;

using Work = Share<HEADS, KEYS>;

// Each of the scorer's warps takes 16 keys of a tile, and a lane has two of them.
using Logits = float[2][HELD];
using Scales = float[2][SCALE_TILES];

// What goes round the ring with a tile.
struct StageState {
  Mbarrier filled, weighed, emptied;
  u64 valid;             // bit k: key k is in the cache
  float4 totals[HEADS];  // by warp. This and `tops` come with a share's last tile
  float tops[HEADS];
  int last;     // whether the tile is its share's last
  int rescale;  // whether what was summed before must be multiplied by `factors`
  float factors[HEADS];
};

struct Shared {
#if FP8
  u8 query[HEAD_DIM / 64][HEAD_PANEL];
#endif
  u8 weights[STAGES][WEIGHT_PANELS][HEAD_PANEL];  // the probabilities, once times each tile's scales
  u8 tiles[STAGES][TILE_BYTES];
  StageState states[STAGES];
  Trimmer<1> trimmer;
  // The rest, like `query`, is the scorer's own.
  float4 best_by_warp[HEADS];
  float unscale[HEADS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch gives too little shared memory");

INLINE int held_head(int i, u32 lane = threadIdx.x) { return i / 2 * 8 + lane % 4 * 2 + i % 2; }
INLINE int held_key(int k) { return 16 * warp_in_group() + 8 * k + threadIdx.x % 32 / 4; }

INLINE float larger(float a, float b) { return fmaxf(a, b); }

// Combines a value over the eight lanes that hold the same heads.
template <typename Combine>
INLINE float over_head(float value, Combine combine) {
#pragma unroll
  for (int distance = 4; distance < 32; distance *= 2)
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
  return value;
}

// One half of a panel, for each eight heads, as the B fragments of two steps.
INLINE void load_half_panel(u32 (&fragments)[OCTETS][4], const u8* panel, int half) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int octet = 0; octet < OCTETS; ++octet)
    load_fragments(fragments[octet], shared_address(panel) + swizzled(8 * octet + lane % 8, 4 * half + lane / 8));
}
