// The warpgroup of attend_slim.cu that turns tiles of keys into weights. It is the block's first.
#pragma once
#if FP8
#include "sm90/slim_query_fp8.cuh"
#else
#include "sm90/slim_query_bf16.cuh"
#endif

// Combines the i-th held head's value over the lanes of this warp, and leaves that in this warp's place.
template <typename Combine>
INLINE void publish_by_warp(float4 (&by_warp)[HEADS], int i, float value, Combine combine) {
  value = over_head(value, combine);
  if (threadIdx.x % 32 < 4) (&by_warp[held_head(i)].x)[warp_in_group()] = value;
}

struct Scorer {
  RunningSoftmax softmax[HELD];
  bool fresh = true;  // whether no tile has had keys yet
  const u32 own_half = settled_by_warp(warp_in_group() / 2), own_bit = settled(1u << held_key(0) % 32);
  const u32 weights_place = settled(threadIdx.x % 32 / 16 * HEAD_PANEL +
                                    swizzled(threadIdx.x % 8, 2 * warp_in_group() + threadIdx.x / 8 % 2));

  // Moves the running maxima, alike in all warps. Seldom needed after a share's first tile.
  INLINE void raise(StageState& state, const Logits& logits) {
#pragma unroll
    for (int i = 0; i < HELD; ++i) publish_by_warp(state.bests, i, larger(logits[0][i], logits[1][i]), larger);
    barrier_wait(SCORER_BARRIER, 1);
    if (threadIdx.x == 0) state.note.rescale = !fresh;
    fresh = false;
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const float4 x = state.bests[held_head(i)];
      const float factor = softmax[i].raise(fmaxf(fmaxf(x.x, x.y), fmaxf(x.z, x.w)), 1);
      if (threadIdx.x < 4) state.factors[held_head(i)] = factor;
    }
  }

  INLINE void store_weights(u8 (&panels)[WEIGHT_PANELS][HEAD_PANEL], const Logits& weights, const Scales& scales,
                            const float (&shrinks)[2]) const {
    const int lane = threadIdx.x % 32, chunk = 2 * warp_in_group() + lane / 8 % 2;
    if constexpr (FP8) {
#pragma unroll
      for (int i = 0; i < OCTETS * WEIGHT_PANELS; i += 2) {
        const int octet = i / WEIGHT_PANELS, first_tile = i % WEIGHT_PANELS;
        u32 blocks[4];
#pragma unroll
        for (int b = 0; b < 4; ++b) {
          const int tile = first_tile + b / 2;
          const float scale =
              (tile < SCALE_TILES ? scales[b % 2][tile % SCALE_TILES] : 1) * (shrinks[b % 2] * WEIGHT_GAIN);
          const float low = weights[b % 2][2 * octet] * scale, high = weights[b % 2][2 * octet + 1] * scale;
          blocks[b] = tile < SCALE_TILES ? pack_f16(low, high) : pack_bf16(low, high);
        }
        store_transposed(panels[first_tile] + weights_place + 1024 * octet, blocks);
      }
    } else {
      u32 blocks[4];  // with eight heads, the same two blocks twice
#pragma unroll
      for (int b = 0; b < 4; ++b)
        blocks[b] = pack_bf16(weights[b % 2][b / 2 % OCTETS * 2], weights[b % 2][b / 2 % OCTETS * 2 + 1]);
      store_transposed(panels[0] + swizzled(lane / 16 % OCTETS * 8 + lane % 8, chunk), blocks);
    }
  }

  INLINE void weigh_tile(Shared& shared, const Query& query, TileNote note, int stage, float scale_log2,
                         Handover handover) {
    StageState& state = shared.states[stage];
    Logits logits;
    alignas(16) Scales scales = {};
    query.score(logits, scales, shared.tiles[stage], handover);

    const u32 valid = own_half ? note.valid[1] : note.valid[0];
    float shrinks[2] = {1, 1};
    bool passed = false;
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      float largest_scale = 0;
#pragma unroll
      for (int t = 0; t < SCALE_TILES; ++t) largest_scale = fmaxf(largest_scale, fabsf(scales[k][t]));
      const KeyRange range(largest_scale);
      if (FP8) shrinks[k] = range.shrink();
      const float offset = !(valid & own_bit << 8 * k) ? minus_infinity() : FP8 ? range.exponent : 0;
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        logits[k][i] = __fmaf_rn(logits[k][i], scale_log2, offset);
        passed |= logits[k][i] > softmax[i].top + RunningSoftmax::SLACK;
      }
    }
    if (fresh || barrier_any(SCORER_BARRIER, passed)) raise(state, logits);

#pragma unroll
    for (int i = 0; i < 2 * HELD; ++i)
      logits[i % 2][i / 2] = softmax[i / 2].weigh(logits[i % 2][i / 2], 1, shrinks[i % 2]);
    store_weights(shared.weights[stage], logits, scales, shrinks);
  }

  INLINE void conclude(StageState& state) const {
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      publish_by_warp(state.totals, i, softmax[i].total, [](float a, float b) { return a + b; });
      if (threadIdx.x < 4) state.tops[held_head(i)] = softmax[i].top;
    }
  }
};

INLINE void run_scorer(Work work, Shared& shared) {
  RingCursor cursor;
  follow_previous_kernel();
  do {
    Scorer scorer;
    const Query query(work, shared, cursor);
    Handover handover;
    for (bool last = false; !last; cursor.advance()) {
      StageState& state = shared.states[cursor.stage];
      if (!STAGGERED || !__all_sync(ALL_LANES, state.filled.has_passed(cursor.parity))) {
        handover.pass(), handover = {};
        state.filled.await(cursor.parity);
      }
      const TileNote note = state.note;
      last = note.last;
      if (note.has_keys()) scorer.weigh_tile(shared, query, note, cursor.stage, work.args.scale_log2, handover);
      else handover.pass();
      if (!STAGGERED || last) state.weighed.arrive();
      else __syncwarp(), handover = {shared_address(&state.weighed)};
      if (last) scorer.conclude(state), state.concluded.arrive();
    }
  } while (work.advance());
}
