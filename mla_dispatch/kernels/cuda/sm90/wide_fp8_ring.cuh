// What the warpgroups of attend_wide_fp8.cu share.
#pragma once
#include "sm90/wide_walk.cuh"
#include "sm90/wide_wgmma.cuh"

// A group of columns has one scale. V4's RoPE, which is part of its value, counts as the last group.
constexpr int GROUPS = V4 ? 8 : 4, GROUP_COLUMNS = VALUE_DIM / GROUPS;
constexpr int ADDER_WARPS = 2 * WARPS;

// What goes round the ring with a tile. Arrays of float2 go by head.
struct StageState {
  Mbarrier filled, weighed, emptied;
  u64 valid;    // bit k: key k is in the cache
  int last;     // whether the tile is its share's last
  int rescale;  // whether what was summed before must be multiplied by `factors`
  float2 factors[HEADS / 2];
  float2 norms[HEADS / 2], lse_log2[HEADS / 2];  // these come with a share's last tile
  uint2 multipliers[GROUPS][KEYS / 16][4];       // in bf16, for keys 2i, 2i + 1, 2i + 8 and 2i + 9 of each 16
};

struct Shared {
  u8 query[PANELS][PANEL_BYTES];
  u8 weights[STAGES][PANEL_BYTES];
  u8 tiles[STAGES][KEYS * PITCH];
  StageState states[STAGES];
  Trimmer<1> trimmer;
  float sinks[HEADS];
  float2 tops[HEADS / 2], by_scorer_warp[WARPS][HEADS / 2];
  float2 by_adder_warp[ADDER_WARPS][HEADS / 2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch gives too little shared memory");

enum Barrier { SCORER_BARRIER = 1, LOADER_BARRIER, ADDERS_BARRIER, CONCLUDED };  // the last plus a stage

// Both products have the heads as columns. Of each eight, lane l holds heads 2 (l % 4) and the next: elements 0 and 1
// in the row l / 4, and elements 2 and 3 eight rows below.
constexpr int OCTETS = HEADS / 8;
using Product = float[OCTETS][4];

// Combines each head's values over the rows of a warp. Lane l gets those of heads 2l and 2l + 1.
template <typename Combine>
INLINE float2 over_rows(float2 (&values)[OCTETS], Combine combine) {
#pragma unroll
  for (int kept = OCTETS / 2; kept; kept /= 2) {
    const bool upper = threadIdx.x & 4 * kept;
    const auto join = [&](float low, float high) {
      return combine(upper ? high : low, __shfl_xor_sync(ALL_LANES, upper ? low : high, 4 * kept));
    };
#pragma unroll
    for (int i = 0; i < OCTETS / 2; ++i)
      if (i < kept) values[i] = {join(values[i].x, values[kept + i].x), join(values[i].y, values[kept + i].y)};
  }
  return values[0];
}

INLINE float larger(float a, float b) { return fmaxf(a, b); }

INLINE u32 multiply_bf16(u32 a, u32 b) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Moving an e4m3's bits into a bf16 is faster than converting, and gives the value over 2^MOVED_EXPONENT.
constexpr int MOVED_EXPONENT = 120;

// Two of the four bytes, times a pair of multipliers that make up for the move.
template <int FIRST, int SECOND>
INLINE u32 dequantize(u32 bytes, u32 multipliers) {
  u32 pair;  // each byte, sign-extended
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(bytes), "n"(0x8080 + 0x11 * FIRST + 0x1100 * SECOND));
  return multiply_bf16(pair << 4 & 0x87f087f0u, multipliers);
}

// Where a lane points ldmatrix, for 16 rows of 32 bytes.
INLINE u32 fragment_rows(const u8* rows) {
  return shared_address(rows) + threadIdx.x % 16 * PITCH + threadIdx.x / 16 % 2 * 16;
}
