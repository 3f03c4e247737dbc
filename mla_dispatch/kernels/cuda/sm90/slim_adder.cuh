// The warpgroup of attend_slim.cu that sums the weighted rows. Each warp owns 128 columns.
#pragma once
#include "sm90/slim_ring.cuh"

// In sums[m], a lane holds one of its warp's columns in elements 0 and 1, and another in 2 and 3. From FP8 they are
// 16m + 2 (lane / 4) and the next; from bf16, 16m + lane / 4 and the eighth after it.
using Sums = float[8][OCTETS][4];

// Where a thread reads every tile.
struct Places {
  const PanelReader reader;
  const u32 warp = settled_by_warp(warp_in_group());
  const u32 fp8_row = settled(threadIdx.x % 32 * PITCH + warp_in_group() * 128);
};

INLINE bool holds_bf16(int m) { return !FP8 || (V4 && m >= 4 && warp_in_group() == WARPS - 1); }

// These two add to sums[FIRST] and the COUNT - 1 after it. `address` finds a 16-byte chunk of their columns.
template <int FIRST, int COUNT, typename Address>
INLINE void add_bf16_values(Sums& sums, const u8* panel, const Places& places, Address address) {
  const int lane = threadIdx.x % 32, key = lane / 16 * 8 + lane % 8;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    u32 weights[OCTETS][4];
    places.reader.load(weights, panel, half);
#pragma unroll
    for (int i = 0; i < 2 * COUNT; ++i) {
      const int step = i / COUNT, m = i % COUNT;
      u32 values[4];
      load_transposed(values, address(key, 2 * m + lane / 8 % 2) + (32 * half + 16 * step) * (FP8 ? PITCH : 128));
#pragma unroll
      for (int octet = 0; octet < OCTETS; ++octet)
        mma_bf16(sums[FIRST + m][octet], values, weights[octet][2 * step], weights[octet][2 * step + 1]);
    }
  }
}

template <int FIRST, int COUNT>
INLINE void add_fp8_values(Sums& sums, const u8* panel, const Places& places, u32 tile) {
  const u32 row = tile + places.fp8_row + 16 * FIRST;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    u32 weights[OCTETS][4], bytes[COUNT][4];
    places.reader.load(weights, panel, half);
#pragma unroll
    for (int m = 0; m < COUNT; ++m) load_transposed(bytes[m], row + 32 * half * PITCH + 16 * m);
#pragma unroll
    for (int i = 0; i < 2 * COUNT; ++i) {
      const int step = i / COUNT, m = i % COUNT;
      const uint2 first = values_to_f16(bytes[m][2 * step]), second = values_to_f16(bytes[m][2 * step + 1]);
      const u32 values[4] = {first.x, first.y, second.x, second.y};
#pragma unroll
      for (int octet = 0; octet < OCTETS; ++octet)
        mma_f16(sums[FIRST + m][octet], values, weights[octet][2 * step], weights[octet][2 * step + 1]);
    }
  }
}

INLINE void add_values(Sums& sums, const Shared& shared, const Places& places, int stage) {
  const u32 tile = shared_address(shared.tiles[stage]), warp = places.warp;
  const auto* panels = shared.weights[stage];
  if constexpr (V4) {
    add_fp8_values<0, 4>(sums, panels[2 * warp], places, tile);
    const auto rope = [&](int key, int chunk) { return tile + key * PITCH + ROPE_OFFSET + 16 * chunk; };
    if (holds_bf16(4)) add_bf16_values<4, 4>(sums, panels[2 * warp + 1], places, rope);
    else add_fp8_values<4, 4>(sums, panels[2 * warp + 1], places, tile);
  } else if constexpr (FP8) {
    add_fp8_values<0, 8>(sums, panels[warp], places, tile);
  } else {
    add_bf16_values<0, 8>(sums, panels[0], places, [&](int key, int chunk) {
      return tile + (2 * warp + chunk / 8) * PANEL_BYTES + swizzled(key, chunk % 8);
    });
  }
}

INLINE void rescale(Sums& sums, const StageState& state) {
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    const float factor = state.factors[held_head(i)];
#pragma unroll
    for (int m = 0; m < 8; ++m) sums[m][i / 2][i % 2] *= factor, sums[m][i / 2][i % 2 + 2] *= factor;
  }
}

// Lane 4i + t works out what concerns the i-th head of those that lane t holds.
INLINE int concluded_head(int lane) { return held_head(lane / 4 % HELD, lane); }

// Weights that hold their scales have a limit, and so has e4m3. For a few tiles, that is close enough to spare a
// search.
INLINE float bound_on_sums(const Sums& sums, int tiles, int lane) {
  constexpr float TILE_LIMIT = KEYS * 448 * WEIGHT_GAIN * (1 << (int)RunningSoftmax::SLACK);
  if (FP8 && !V4 && tiles <= 16) return tiles * TILE_LIMIT;
  float own = 0;
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    F16Range range;
#pragma unroll
    for (int m = 0; m < 8; ++m) range.include(sums[m][i / 2][i % 2], sums[m][i / 2][i % 2 + 2]);
    const float largest = over_head(range.largest, larger);
    own = lane / 4 % HELD == i ? largest : own;
  }
  return own;
}

// Also gives the share's last stage back.
template <bool IS_PART>
INLINE void store(const Work& work, const Sums& sums, StageState& state, float sink, int tiles) {
  const int thread = thread_in_group_anew(), lane = thread % 32, own_head = concluded_head(lane);
  const float4 x = state.totals[own_head];
  float lse_log2;
  const float norm =
      finish_softmax(state.tops[own_head], x.x + x.y + x.z + x.w, sink, lse_log2) * (FP8 ? 1 / WEIGHT_GAIN : 1);
  state.emptied.arrive();
  const F16Range range = {IS_PART ? bound_on_sums(sums, tiles, lane) : 0};
  const float own_gain = IS_PART ? range.gain() : norm;

  const bool odd = lane / 4 % 2;
  const u32 head_stride = IS_PART ? work.args.splits * VALUE_DIM / 2 : VALUE_DIM / 2;
  u32* const first = (u32*)work.output(0) + thread / 32 * 64;
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    const int head = held_head(i, lane);
    const float gain = __shfl_sync(ALL_LANES, own_gain, 4 * i + lane % 4);
#pragma unroll
    for (int m = 0; m < 8; ++m) {
      u32 pair = pack_output<IS_PART>(sums[m][i / 2][i % 2] * gain, sums[m][i / 2][i % 2 + 2] * gain);
      // Two lanes trade a column each, so that both hold adjacent ones.
      if (!FP8 || (V4 && m >= 4))
        pair = __byte_perm(pair, __shfl_xor_sync(ALL_LANES, pair, 4), !holds_bf16(m) ? 0x3210 : odd ? 0x3276 : 0x5410);
      u32* const target = first + (head * head_stride + (holds_bf16(m) ? lane / 8 + 4 * odd : lane / 4));
      store_if(head < work.heads, target + 8 * m, pair);
    }
  }
  if (lane < HEADS) work.summarize(own_head, thread / 32, {lse_log2, range.unscale() * norm});
}

INLINE void run_adder(Work work, Shared& shared) {
  RingCursor cursor;
  const Places places;
  u32 conclusions = 0;  // bit s: the parity of stage s's next one
  follow_previous_kernel();
  do {
    if (!FP8) {  // the query comes round first
      shared.states[cursor.stage].weighed.await(cursor.parity);
      shared.states[cursor.stage].emptied.arrive();
      cursor.advance();
    }
    Sums sums = {};
    int tiles = 0;  // that had keys
    const float sink = work.sink(concluded_head(threadIdx.x % 32));
    for (;; cursor.advance()) {
      StageState& state = shared.states[cursor.stage];
      state.weighed.await(cursor.parity);
      const TileNote note = state.note;
      if (note.has_keys()) {
        if (note.rescale) rescale(sums, state);
        add_values(sums, shared, places, cursor.stage);
        ++tiles;
      }
      if (note.last) break;
      state.emptied.arrive();
    }
    StageState& state = shared.states[cursor.stage];
    state.concluded.await(conclusions >> cursor.stage & 1);
    conclusions ^= 1 << cursor.stage;
    if (work.is_part()) store<true>(work, sums, state, sink, tiles);
    else store<false>(work, sums, state, sink, tiles);
    cursor.advance();
  } while (work.advance());
}
