// The warpgroup of attend_slim.cu that sums the weighted rows. Each warp owns 128 columns, or one FP8 scale tile.
#pragma once
#include "sm90/slim_ring.cuh"

// In sums[m], a lane holds one of its warp's columns in elements 0 and 1, and another in 2 and 3. From FP8 they are
// 16m + 2 (lane / 4) and the next; from bf16, 16m + lane / 4 and the eighth after it.
using Sums = float[8][OCTETS][4];

INLINE void add_bf16_values(Sums& sums, const Shared& shared, int stage) {
  const int lane = threadIdx.x % 32, key = lane / 16 * 8 + lane % 8;
  const u32 panels = shared_address(shared.tiles[stage]) + 2 * warp_in_group() * PANEL_BYTES;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    u32 weights[OCTETS][4];
    load_half_panel(weights, shared.weights[stage][0], half);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int step = i / 8, m = i % 8;
      u32 values[4];
      const u32 first_keys = panels + m / 4 * PANEL_BYTES + swizzled(key, m % 4 * 2 + lane / 8 % 2);
      load_transposed(values, first_keys + (32 * half + 16 * step) * 128);
#pragma unroll
      for (int octet = 0; octet < OCTETS; ++octet)
        mma_bf16(sums[m][octet], values, weights[octet][2 * step], weights[octet][2 * step + 1]);
    }
  }
}

INLINE void add_fp8_values(Sums& sums, const Shared& shared, int stage) {
  const u32 row = shared_address(shared.tiles[stage]) + threadIdx.x % 32 * PITCH + warp_in_group() * 128;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    u32 weights[OCTETS][4], bytes[8][4];
    load_half_panel(weights, shared.weights[stage][warp_in_group()], half);
#pragma unroll
    for (int m = 0; m < 8; ++m) load_transposed(bytes[m], row + 32 * half * PITCH + 16 * m);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int step = i / 8, m = i % 8;
      const uint2 first = values_to_f16(bytes[m][2 * step]), second = values_to_f16(bytes[m][2 * step + 1]);
      const u32 values[4] = {first.x, first.y, second.x, second.y};
#pragma unroll
      for (int octet = 0; octet < OCTETS; ++octet)
        mma_f16(sums[m][octet], values, weights[octet][2 * step], weights[octet][2 * step + 1]);
    }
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

// The factor for the i-th held head's sums on their way out, and for a part, the unit that it is then in.
INLINE float output_gain(const Work& work, const Sums& sums, const StageState& state, int i, float norm, float& unit) {
  if constexpr (FP8) {
    // A normalized sum is at most 448 x WEIGHT_GAIN, so in this unit it fits fp16.
    constexpr float PART_UNIT = WEIGHT_GAIN / 64;
    unit = state.unit * PART_UNIT;
    return norm * (work.is_part() ? 1 / PART_UNIT : state.unit);
  } else {
    if (!work.is_part()) return unit = norm;
    F16Range range;
#pragma unroll
    for (int m = 0; m < 8; ++m) range.include(sums[m][i / 2][i % 2], sums[m][i / 2][i % 2 + 2]);
    range.largest = over_head(range.largest, larger);
    unit = range.unscale() * norm;
    return range.gain();
  }
}

INLINE void store(const Work& work, const Sums& sums, const StageState& state) {
  const int lane = threadIdx.x % 32;
  const bool odd = lane / 4 % 2;
  const int column = warp_in_group() * 128 + (FP8 ? lane / 4 * 2 : lane / 4 + 7 * odd);
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    const int head = held_head(i);
    const float4 x = state.totals[head];
    float lse_log2, unit;
    const float norm = finish_softmax(state.tops[head], x.x + x.y + x.z + x.w, lse_log2);
    const float gain = output_gain(work, sums, state, i, norm, unit);
    if (lane < 4) work.summarize(head, warp_in_group(), {lse_log2, unit});
    u32* output = (u32*)(work.output(head) + 2 * column);
#pragma unroll
    for (int m = 0; m < 8; ++m) {
      u32 pair = work.pack(sums[m][i / 2][i % 2] * gain, sums[m][i / 2][i % 2 + 2] * gain);
      // Two lanes trade a column each, so that both hold adjacent ones.
      if (!FP8) pair = __byte_perm(pair, __shfl_xor_sync(ALL_LANES, pair, 4), odd ? 0x3276 : 0x5410);
      if (head < work.heads) output[8 * m] = pair;
    }
  }
}

INLINE void run_adder(Work work, Shared& shared) {
  RingCursor cursor;
  do {
    if (!FP8) {  // the query comes round first
      shared.states[cursor.stage].weighed.await(cursor.parity);
      shared.states[cursor.stage].emptied.arrive();
      cursor.advance();
    }
    Sums sums = {};
    for (int tile = 0; tile < work.tiles; ++tile, cursor.advance()) {
      StageState& state = shared.states[cursor.stage];
      state.weighed.await(cursor.parity);
      if (state.valid) {
        if (state.rescale) rescale(sums, state);
        if (FP8) add_fp8_values(sums, shared, cursor.stage);
        else add_bf16_values(sums, shared, cursor.stage);
      }
      if (tile + 1 == work.tiles) store(work, sums, state);
      state.emptied.arrive();
    }
  } while (work.advance());
}
