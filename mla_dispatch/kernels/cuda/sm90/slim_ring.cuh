// What the three warpgroups of attend_slim.cu share. The build also defines BLOCK_HEADS and STAGGERED.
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

constexpr int START_BARRIER = 0, SCORER_BARRIER = 1, LOADER_BARRIER = 2;

using Work = Share<HEADS, KEYS>;

// Each of the scorer's warps takes 16 keys of a tile, and a lane has two of them.
using Logits = float[2][HELD];
using Scales = float[2][SCALE_TILES];

struct alignas(16) TileNote {
  u32 valid[2];  // bit k: row k of that half holds a key
  int last;      // whether the tile is its share's last
  int rescale;   // whether what was summed before must be multiplied by `factors`

  INLINE bool has_keys() const { return valid[0] | valid[1]; }
};

// What goes round the ring with a tile.
struct StageState {
  static constexpr int BARRIERS = 4;
  Mbarrier filled, weighed, emptied;
  Mbarrier concluded;  // only with a share's last tile, for `totals` and `tops`
  TileNote note;
  float4 totals[HEADS], bests[HEADS];  // by warp
  float tops[HEADS], factors[HEADS];
};

// Where the rows of a tile come from.
struct alignas(16) RowList {
  const u8* sources[KEYS];
  u32 valid[2];
  int slots[V4 ? KEYS : 1];
};
static_assert(Trimmer<1>::PERIOD == WARPS, "the loader trims once for each round of lists");

struct Shared {
#if FP8
  u8 query[HEAD_DIM / 64][HEAD_PANEL];
#endif
  u8 weights[STAGES][WEIGHT_PANELS][HEAD_PANEL];  // the probabilities, once times each tile's scales
  u8 tiles[STAGES][TILE_BYTES];
  StageState states[STAGES];
  float unscale[HEADS];  // of `query`
  RowList lists[WARPS];
  Trimmer<1> trimmer;
  volatile int may_read;  // whether the kernel before this one has ended
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch gives too little shared memory");

INLINE int held_head(int i, u32 lane = threadIdx.x) { return i / 2 * 8 + lane % 4 * 2 + i % 2; }
INLINE int held_key(int k) { return 16 * warp_in_group() + 8 * k + threadIdx.x % 32 / 4; }

// Both give their argument. The compiler then keeps it in a register, and does not work it out again for every tile.
constexpr bool SPARE_REGISTERS = HEADS < 32;
INLINE u32 settled(u32 value) { return SPARE_REGISTERS ? __shfl_xor_sync(ALL_LANES, value, 0) : value; }
INLINE u32 settled_by_warp(u32 value) { return SPARE_REGISTERS ? __shfl_sync(ALL_LANES, value, 0) : value; }

INLINE float larger(float a, float b) { return fmaxf(a, b); }

// Combines a value over the eight lanes that hold the same heads.
template <typename Combine>
INLINE float over_head(float value, Combine combine) {
#pragma unroll
  for (int distance = 4; distance < 32; distance *= 2)
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
  return value;
}

struct PanelReader {
  const u32 first = settled(swizzled(threadIdx.x % 8, threadIdx.x % 32 / 8));

  // One half of a panel, for each eight heads, as the B fragments of two steps.
  INLINE void load(u32 (&fragments)[OCTETS][4], const u8* panel, int half) const {
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet)
      load_fragments(fragments[octet], shared_address(panel) + (first ^ 64 * half) + 1024 * octet);
  }
};

// A tile that a scorer's warp has weighed, and may not have passed on yet.
//
// If the adder starts on it at once, both want the tensor cores together, and then neither does. So where the next tile
// is already in, a STAGGERED scorer first multiplies that. Its softmax then runs beside the adder's products.
struct Handover {
  u32 barrier = 0;  // the address of `weighed`, if there is such a tile

  // Without a branch, which would keep the products around it apart.
  INLINE void pass() const {
    if constexpr (STAGGERED)
      asm volatile(
          "{ .reg .pred one, p; elect.sync _|one, 0xffffffff; setp.ne.and.u32 p, %0, 0, one;"
          "@p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(barrier)
          : "memory");
  }
};
