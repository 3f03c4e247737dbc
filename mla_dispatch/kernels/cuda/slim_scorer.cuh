// The warpgroup of attend_slim.cu that turns tiles of keys into weights. It is the block's first.
#pragma once
#include "slim_query.cuh"

// Combines the i-th held head's value over the lanes of this warp, and leaves that in this warp's place.
template <typename Combine>
INLINE void publish_by_warp(float4 (&by_warp)[HEADS], int i, float value, Combine combine) {
#pragma unroll
  for (int distance = 4; distance < 32; distance *= 2)
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
  if (threadIdx.x % 32 < 4) (&by_warp[held_head(i)].x)[warp_in_group()] = value;
}

// A lane has two keys of each tile.
struct Scorer {
  RunningSoftmax softmax[HELD];
  ScaleRange scale_range;

  // Moves the running maxima and the scales' range, alike in all warps. Seldom needed after a share's first tile.
  INLINE void raise(Shared& shared, Note& note, const float (&logits)[2][HELD], u32 largest_scale, float scale_log2) {
    const auto larger = [](float a, float b) { return fmaxf(a, b); };
    (&shared.scale_by_warp.x)[warp_in_group()] = __reduce_max_sync(ALL_LANES, largest_scale);
#pragma unroll
    for (int i = 0; i < HELD; ++i) publish_by_warp(shared.best_by_warp, i, larger(logits[0][i], logits[1][i]), larger);
    barrier_wait(SCORER_BARRIER, 1);
    const uint4 largest = shared.scale_by_warp;
    const float shrink = scale_range.include(max(max(largest.x, largest.y), max(largest.z, largest.w)));
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const float4 x = shared.best_by_warp[held_head(i)];
      const float factor = shrink * softmax[i].raise(fmaxf(fmaxf(x.x, x.y), fmaxf(x.z, x.w)), scale_log2);
      if (threadIdx.x < 4) note.factors[held_head(i)] = factor;
    }
  }

  INLINE void weigh_tile(Shared& shared, const Query& query, int stage, float scale_log2) {
    const int warp = warp_in_group(), lane = threadIdx.x % 32;
    const u8* tile = shared.tiles[stage];
    Note& note = shared.notes[stage];
    Products products = {};
    query.multiply(products, tile);

    alignas(16) float scales[2][SCALE_TILES];
    float logits[2][HELD], largest_scale = 0;
    bool passed = false;
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      const int key = 16 * warp + 8 * k + lane / 4;
      const bool valid = note.valid >> key & 1;
      *(float4*)scales[k] = *(const float4*)(tile + key * PITCH + LATENT);
#pragma unroll
      for (int t = 0; t < SCALE_TILES; ++t) largest_scale = fmaxf(largest_scale, fabsf(scales[k][t]));
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        float latent = 0;
#pragma unroll
        for (int t = 0; t < SCALE_TILES; ++t) latent += scales[k][t] * products[t][i / 2][2 * k + i % 2];
        const float logit = latent * shared.unscale[held_head(i)] + products[SCALE_TILES][i / 2][2 * k + i % 2];
        logits[k][i] = valid ? logit : minus_infinity();
        passed |= softmax[i].is_passed_by(logits[k][i], scale_log2);
      }
    }
    const u32 scale_bits = __float_as_uint(largest_scale);
    passed = barrier_any(SCORER_BARRIER, passed || scale_range.is_passed_by(scale_bits));
    if (passed) raise(shared, note, logits, scale_bits, scale_log2);
    if (threadIdx.x == 0) note.rescale = passed;

#pragma unroll
    for (int i = 0; i < 2 * HELD; ++i) logits[i % 2][i / 2] = softmax[i / 2].weigh(logits[i % 2][i / 2], scale_log2);
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; ++i) {
      const int octet = i / 2, first_tile = i % 2 * 2;
      u32 blocks[4];
#pragma unroll
      for (int b = 0; b < 4; ++b) {
        const float scale = scales[b % 2][first_tile + b / 2] * scale_range.gain();
        blocks[b] = pack_f16(logits[b % 2][2 * octet] * scale, logits[b % 2][2 * octet + 1] * scale);
      }
      u8* panel = shared.weights[stage][first_tile + lane / 16];
      store_transposed(panel + swizzled(8 * octet + lane % 8, 2 * warp + lane / 8 % 2), blocks);
    }
  }

  INLINE void conclude(Note& note) const {
    if (threadIdx.x == 0) note.unit = scale_range.unit();
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      publish_by_warp(note.totals, i, softmax[i].total, [](float a, float b) { return a + b; });
      if (threadIdx.x < 4) note.tops[held_head(i)] = softmax[i].top;
    }
  }
};

INLINE void run_scorer(Work work, Shared& shared) {
  Turn turn;
  do {
    stage_query(work, shared);
    const Query query(shared);
    Scorer scorer;
    for (int tile = 0; tile < work.tiles; ++tile, turn.advance()) {
      Note& note = shared.notes[turn.stage];
      note.filled.await(turn.parity);
      if (note.valid) scorer.weigh_tile(shared, query, turn.stage, work.args.scale_log2);
      if (tile + 1 == work.tiles) scorer.conclude(note);
      note.weighed.arrive();
    }
  } while (work.advance());
}
