// How each warp of an indexer brings its keys from memory to registers.
#pragma once
#include "common/scores_schedule.cuh"

// A warp's part of one tile.
struct alignas(128) Stage {
  u8 keys[WARP_KEYS * DIM];
  float scales[WARP_KEYS];
};

INLINE void copy_if(bool wanted, u32 target, const void* source) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async.cg.shared.global [%1], [%2], 16;}" ::"r"((int)wanted),
               "r"(target), "l"(source)
               : "memory");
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

// Memory idles while the blocks make their schedule. So one warp of each asks L2 for a few of the first pages of a
// decode batch's requests, whoever will take them.
INLINE void warm_first_pages(const Arguments& a) {
  const u32 lane = threadIdx.x % 32, number = lane * gridDim.x + blockIdx.x;
  if (SM < 90 || threadIdx.x / 32 != WARPS - 1 || lane >= a.warmed_pages) return;
  const u32 column = number / a.num_requests, request = number - column * a.num_requests;
  if (column * PAGE_KEYS >= a.width) return;
  const u32 page = __ldcg(a.table + request * a.table_stride + column * a.page_step);
  const int keys = keys_seen(max(__ldcg(a.seq_lens + request * a.length_step), 0));
  if (page < a.num_pages & column * PAGE_KEYS < keys & keys >= a.least_keys)
    prefetch_span(a.index + page * a.index_stride, PAGE_KEYS * (DIM + 4));
}

// A warp's keys on their way from memory. Lane l holds the place of every 32nd tile from the lth.
struct KeyStream {
  static constexpr bool FIXED_ROW = TILE_KEYS % PAGE_KEYS == 0;  // the warp's keys start at one row of every page

  const u32 lane = threadIdx.x % 32;
  Place window, next_window;
  u32 turn, stage;  // the stage in bytes
  u32 cached;       // a bit for each tile in the ring, the newest lowest
  u32 fixed_row, key_target, scale_target, key_reader, scale_reader;
  const u8* source;

  // `first` starts the warp's ring, and `row` is the key whose scale this lane wants.
  INLINE KeyStream(const Arguments& a, const Stage& first, int row) {
    fixed_row = kept(FIXED_ROW ? warp_start() % PAGE_KEYS : 0);
    key_target = kept(shared_address(first.keys) + swizzled(lane / 8, lane % 8));
    scale_target = kept(shared_address(first.scales) + 16 * lane);
    key_reader = kept(shared_address(first.keys) + swizzled(lane % 16, lane / 16));
    scale_reader = kept(shared_address(first.scales + row));
    source = kept(a.index + fixed_row * DIM + 16 * lane);
  }

  INLINE void start(const Arguments& a, Place first_window) {
    window = next_window = first_window;
    turn = stage = cached = 0;
    fill(a);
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
    for (int i = 0; i < 4; ++i) copy_if(wanted, (key_target + stage ^ i % 2 * 64) + 512 * i, keys + 512 * i);
    copy_if(wanted && lane < 4, scale_target + stage, keys + place.keys_to_scales());
    commit_copies();
    cached = 2 * cached + wanted;
    stage = stage == (STAGES - 1) * sizeof(Stage) ? 0 : stage + sizeof(Stage);
    ++turn;
  }

  // The oldest tile, as wgmma's left operand, and one key's scale. Gives whether its page exists.
  INLINE bool take(u32 (&keys)[4][4], float& scale) const {
    wait_for_copies<STAGES - 1>();
    __syncwarp();
#pragma unroll
    for (int k = 0; k < 4; ++k) load_fragments(keys[k], key_reader + stage ^ 32 * k);
    asm volatile("ld.shared.f32 %0, [%1];" : "=f"(scale) : "r"(scale_reader + stage) : "memory");
    __syncwarp();
    return cached >> (STAGES - 1) & 1;
  }
};
