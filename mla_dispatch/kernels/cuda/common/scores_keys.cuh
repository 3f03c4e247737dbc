// How each warp of an indexer brings its keys from memory to registers.
#pragma once
#include "common/scores_schedule.cuh"

// A warp's part of one tile. The even keys come first, so that a lane's two rows of a product are adjacent keys.
struct alignas(128) Stage {
  u8 keys[WARP_KEYS * DIM];
  float scales[WARP_KEYS];
};

// The tiles x tokens of one block, up to which the batch's scores fit in L2 beside the stream of keys.
constexpr int MOST_KEPT_TILES = 512;

INLINE u64 cache_policy(bool evict_first) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return evict_first ? first : normal;
}

INLINE void copy_if(bool wanted, u32 target, const void* source, u64 policy) {
#define COPY_IF "{.reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async.cg.shared.global"
#define COPY_OPERANDS "r"((int)wanted), "r"(target), "l"(source)
  if (WHOLE_GROUPS)
    asm volatile(COPY_IF ".L2::cache_hint [%1], [%2], 16, %3;}" ::COPY_OPERANDS, "l"(policy) : "memory");
  else asm volatile(COPY_IF " [%1], [%2], 16;}" ::COPY_OPERANDS : "memory");
}

// Makes the compiler keep a value in a register, where it would work it out again for every tile.
INLINE u32 kept(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <class T>
INLINE T* kept(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

INLINE void prefetch_keys(const Arguments& a, Place place) {
  if (!place.is_cached(a)) return;
  const u8* keys = a.index + place.page * a.index_stride + place.row * DIM;
  prefetch_span(keys, sizeof(Stage::keys));
  prefetch(keys + place.keys_to_scales());
}

// A warp's keys on their way from memory. Lane l holds the place of every 32nd tile from the lth.
struct KeyStream {
  static constexpr bool FIXED_ROW = TILE_KEYS % PAGE_KEYS == 0;  // the warp's keys start at one row of every page

  // Each copy's target passes through an XOR with this. Given a plain sum and a cache policy, ptxas can emit an
  // illegal instruction.
  static constexpr u32 DISGUISE = WHOLE_GROUPS ? 16 : 0;

  const u32 lane = threadIdx.x % 32;
  u64 policy;
  Place window, next_window;
  u32 turn, stage;  // the stage in bytes
  u32 cached;       // a bit for each tile in the ring, the newest lowest
  u32 fixed_row, key_target, scale_target, key_reader, scale_reader;
  const u8* source;

  // `first` starts the warp's ring.
  INLINE KeyStream(const Arguments& a, const Stage& first) : policy(cache_policy(a.next_n == GROUP)) {
    fixed_row = kept(FIXED_ROW ? warp_start() % PAGE_KEYS : 0);
    key_target = kept(shared_address(first.keys) + swizzled(lane / 8, lane % 8) ^ DISGUISE);
    scale_target = kept(shared_address(first.scales) + 16 * lane ^ DISGUISE);
    key_reader = kept(shared_address(first.keys) + swizzled(lane % 16, lane / 16));
    scale_reader = kept(shared_address(first.scales + lane / 4 * 2));
    source = kept(a.index + (fixed_row + lane / 8 * 2) * DIM + lane % 8 * 16);
  }

  INLINE void start(const Arguments& a, Place first_window) {
    window = next_window = first_window;
    turn = stage = cached = 0;
    fill(a);
  }

  // Keys that only one unit reads are the first to leave L2, if that keeps the scores there for the top-k.
  INLINE void set_policy(const Arguments& a, const Schedule& schedule) {
    const bool fitting = schedule.end_tile - schedule.first_tile <= MOST_KEPT_TILES / GROUP * schedule.stride;
    policy = cache_policy(a.next_n == GROUP && __any_sync(ALL_LANES, fitting));
  }

  // Call before each `fill` after the ring's first round. `fill` has no branches, so that it can run under a wgmma.
  INLINE void look_ahead(const Arguments& a, const Schedule& schedule) {
    if (turn % 16) return;
    if (turn % 32) next_window = find_entry(a, schedule, turn + 16 + lane).read();
    else window = next_window;
  }

  INLINE void fill(const Arguments& a) {
    const Place place = {__shfl_sync(ALL_LANES, window.page, turn),
                         FIXED_ROW ? fixed_row : __shfl_sync(ALL_LANES, window.row, turn)};
    const u8* keys = source + place.page * a.index_stride + (FIXED_ROW ? 0 : place.row * DIM);
    const bool wanted = place.is_cached(a);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 target = (key_target + stage ^ DISGUISE + i % 2 * 64) + 512 * i;
      copy_if(wanted, target, keys + (i % 2 * 8 + i / 2) * DIM, policy);
    }
    copy_if(wanted && lane < 4, scale_target + stage ^ DISGUISE, keys + place.keys_to_scales(), policy);
    commit_copies();
    cached = 2 * cached + wanted;
    stage = stage == (STAGES - 1) * sizeof(Stage) ? 0 : stage + sizeof(Stage);
    ++turn;
  }

  // The oldest tile, as wgmma's left operand, and the scales of this lane's keys. Gives whether its page exists.
  INLINE bool take(u32 (&keys)[4][4], float2& scales) const {
    wait_for_copies<STAGES - 1>();
    __syncwarp();
#pragma unroll
    for (int k = 0; k < 4; ++k) load_fragments(keys[k], key_reader + stage ^ 32 * k);
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
                 : "=f"(scales.x), "=f"(scales.y)
                 : "r"(scale_reader + stage)
                 : "memory");
    __syncwarp();
    return cached >> (STAGES - 1) & 1;
  }
};
