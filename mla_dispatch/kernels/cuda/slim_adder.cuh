// The warpgroup of attend_slim.cu that sums the weighted rows. Each warp owns 128 columns, which is one scale tile.
#pragma once
#include "slim_ring.cuh"

// In sums[m], a lane holds its warp's column 16m + 2 (lane / 4) in elements 0 and 1, and the next in 2 and 3.
using Sums = float[8][OCTETS][4];

INLINE void add_values(Sums& sums, const Shared& shared, int stage) {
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

INLINE void rescale(Sums& sums, const Note& note) {
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    const float factor = note.factors[held_head(i)];
#pragma unroll
    for (int m = 0; m < 8; ++m) sums[m][i / 2][i % 2] *= factor, sums[m][i / 2][i % 2 + 2] *= factor;
  }
}

INLINE void store(const Work& work, const Sums& sums, const Note& note) {
  // A normalized sum is at most 448 x WEIGHT_GAIN, so in this unit it fits fp16.
  constexpr float PART_UNIT = WEIGHT_GAIN / 64;
  const int lane = threadIdx.x % 32, column = warp_in_group() * 128 + lane / 4 * 2;
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    const int head = held_head(i);
    const float4 x = note.totals[head];
    float lse_log2;
    const float norm = RunningSoftmax{note.tops[head]}.finish(x.x + x.y + x.z + x.w, lse_log2);
    const float gain = norm * (work.is_part() ? 1 / PART_UNIT : note.unit);
    if (lane < 4) work.summarize(head, warp_in_group(), {lse_log2, note.unit * PART_UNIT});
    u32* output = (u32*)(work.output(head) + 2 * column);
#pragma unroll
    for (int m = 0; m < 8; ++m) {
      const u32 pair = work.pack(sums[m][i / 2][i % 2] * gain, sums[m][i / 2][i % 2 + 2] * gain);
      if (head < work.heads) output[8 * m] = pair;
    }
  }
}

INLINE void run_adder(Work work, Shared& shared) {
  Turn turn;
  do {
    Sums sums = {};
    for (int tile = 0; tile < work.tiles; ++tile, turn.advance()) {
      Note& note = shared.notes[turn.stage];
      note.weighed.await(turn.parity);
      if (note.valid) {
        if (note.rescale) rescale(sums, note);
        add_values(sums, shared, turn.stage);
      }
      if (tile + 1 == work.tiles) store(work, sums, note);
      note.emptied.arrive();
    }
  } while (work.advance());
}
