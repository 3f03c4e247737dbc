// The warpgroup of attend_wide_fp8.cu that turns rows into weights. A warp takes 16 keys of a tile, and a lane two.
#pragma once
#include "sm90/wide_fp8_ring.cuh"

INLINE int held_key(int half, u32 thread = threadIdx.x) { return thread / 32 * 16 + 8 * half + thread % 32 / 4; }

// ldmatrix gives a lane four adjacent bytes of a key, which the product takes for two pairs eight columns apart.
// The query's columns are put in the same order.
template <int FIRST, int COUNT>
INLINE void arrange_panels(Shared& shared) {
  const int thread = thread_in_group_anew(), head = thread / 32 * 16 + thread % 16;
  __syncwarp();
  uint4 *low[2], *high[2], a[2 * COUNT], b[2 * COUNT];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int chunk = thread / 16 % 2 * 2 + 4 * i;
    low[i] = (uint4*)(shared.query[FIRST] + swizzled(head, chunk));
    high[i] = (uint4*)(shared.query[FIRST] + swizzled(head, chunk + 1));
  }
#pragma unroll
  for (int i = 0; i < 2 * COUNT; ++i)
    a[i] = low[i % 2][i / 2 * PANEL_BYTES / 16], b[i] = high[i % 2][i / 2 * PANEL_BYTES / 16];
#pragma unroll
  for (int i = 0; i < 2 * COUNT; ++i) {
    low[i % 2][i / 2 * PANEL_BYTES / 16] = {a[i].x, a[i].z, b[i].x, b[i].z};
    high[i % 2][i / 2 * PANEL_BYTES / 16] = {a[i].y, a[i].w, b[i].y, b[i].w};
  }
}

INLINE void arrange_query(Shared& shared) {
  wait_for_copies<2>();
  arrange_panels<0, QUERY_BATCH>(shared);
  wait_for_copies<1>();
  arrange_panels<QUERY_BATCH, LATENT / 64 - QUERY_BATCH>(shared);
  wait_for_copies<0>();
  publish_to_async();
}

// The scales of a lane's two keys, which are the halves of each pair of bf16 here. A quad shares the groups out.
//
// A multiplier would overflow for a scale of 2^8 or more. Such a key is shrunk by a power of two, and its logits and
// weights grow by as much.
struct KeyScales {
  static constexpr u32 UNIT = 0x00800080;  // of both exponents

  u32 multipliers[GROUPS / 4];
  u32 excess;  // in those units

  INLINE KeyScales(const u8* tile) {
    const int part = threadIdx.x % 4;
    const u8* source = tile + held_key(0) * PITCH + (V4 ? USED_BYTES + 2 * part : LATENT + 4 * part + 2);
    const u32 stored = *(const unsigned short*)source | (u32) * (const unsigned short*)(source + 8 * PITCH) << 16;
    multipliers[0] = V4 ? (stored & 0x00ff00ff) << 7 : stored;
    if constexpr (V4)
      multipliers[GROUPS / 4 - 1] = part == 3 ? (127 - MOVED_EXPONENT) * UNIT : (stored & 0xff00ff00) >> 1;
    constexpr u32 LARGEST = (254 - MOVED_EXPONENT) * UNIT;
    excess = LARGEST;
#pragma unroll
    for (u32 scale : multipliers) excess = __vmaxu2(excess, scale & 255 * UNIT);
    excess = __vmaxu2(excess, __shfl_xor_sync(ALL_LANES, excess, 1));
    excess = __vmaxu2(excess, __shfl_xor_sync(ALL_LANES, excess, 2)) - LARGEST;
#pragma unroll
    for (u32& scale : multipliers) scale = multiply_bf16(scale, (127 + MOVED_EXPONENT) * UNIT - excess);
  }

  INLINE u32 of_group(int group) const {
    return __shfl_sync(ALL_LANES, multipliers[group % (GROUPS / 4)], group / (GROUPS / 4), 4);
  }
  INLINE u32 shrinkage() const { return 127 * UNIT - excess; }
  INLINE u32 growth() const { return 127 * UNIT + excess; }

  INLINE void pass_on(StageState& state) const {
    const u32 thread = thread_in_group_anew(), row = thread % 32 / 4;
#pragma unroll
    for (int i = 0; i < GROUPS / 4; ++i) {
      auto* target = (unsigned short*)&state.multipliers[thread % 4 * (GROUPS / 4) + i][thread / 32][row / 2];
      target[row % 2] = multipliers[i], target[2 + row % 2] = multipliers[i] >> 16;
    }
  }
};

INLINE u32 twice(u32 pair, int half) { return __byte_perm(pair, 0, half ? 0x3232 : 0x1010); }

// Converts 32 columns at a time, while the tensor cores work on those before.
template <typename Meanwhile>
INLINE void find_logits(Product& logits, const Shared& shared, const u8* tile, const KeyScales& scales,
                        Meanwhile meanwhile) {
  constexpr int SPANS = LATENT / 32, ROPE_STEPS = ROPE_DIM / 16;
  constexpr int AHEAD = 2, LAST_SPANS = 4;  // those that are read before their turn, and those after `meanwhile`
  const u32 rows = fragment_rows(tile + 16 * warp_in_group() * PITCH);
  const u64 query = panel_descriptor(shared.query);
  const auto columns = [&](int step) { return query + (step / 4 * PANEL_BYTES + step % 4 * 32) / 16; };
  u32 bytes[SPANS][4], pair, rope[4][4];
#pragma unroll
  for (int i = 0; i < ROPE_STEPS; ++i) load_fragments(rope[i], rows + ROPE_OFFSET + 32 * i);
#pragma unroll
  for (int span = 0; span < AHEAD; ++span) load_fragments(bytes[span], rows + 32 * span);
  u32 next_pair = scales.of_group(0);
#pragma unroll
  for (int i = 0; i < 4 * ROPE_STEPS; ++i)
    rope[i / 4][i % 4] = multiply_bf16(rope[i / 4][i % 4], twice(scales.shrinkage(), i % 2));
  wgmma_begin(logits);
#pragma unroll
  for (int i = 0; i < ROPE_STEPS; ++i) wgmma_rows(logits, rope[i], columns(2 * SPANS + i));
  if (ROPE) wgmma_commit<2>();
#pragma unroll
  for (int span = 0; span < SPANS; ++span) {
    const int group = 32 * span / GROUP_COLUMNS;
    if (span + AHEAD < SPANS) load_fragments(bytes[span + AHEAD], rows + 32 * (span + AHEAD));
    if (32 * span % GROUP_COLUMNS == 0) {
      pair = next_pair;
      if ((group + 1) * GROUP_COLUMNS < LATENT) next_pair = scales.of_group(group + 1);
    }
    u32 keys[2][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      keys[i / 2][i % 2] = dequantize<0, 1>(bytes[span][i], twice(pair, i % 2));
      keys[i / 2][2 + i % 2] = dequantize<2, 3>(bytes[span][i], twice(pair, i % 2));
    }
    pin_operand(keys[0]), pin_operand(keys[1]);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2; ++i) wgmma_rows(logits, keys[i], columns(2 * span + i));
    wgmma_commit<2>();
    if (span == SPANS - LAST_SPANS) meanwhile();
  }
  wgmma_drain(logits);
}

// The online softmax of all heads, in base 2. Their maxima are in shared memory.
struct SharedSoftmax {
  // The maxima move only when one is passed by this much, as moving them takes two barriers.
  static constexpr float SLACK = 8;

  Shared& shared;
  float2 totals[OCTETS] = {};  // over this lane's keys

  INLINE SharedSoftmax(Shared& memory) : shared(memory) {
    if (threadIdx.x < 32) shared.tops[threadIdx.x] = {NO_LOGIT, NO_LOGIT};
  }

  // Turns logits into weights. Gives whether the maxima moved, and then leaves factors for what was summed before.
  INLINE bool update(Product& logits, float2* factors) {
    float2 tops[OCTETS];
    float excess[2] = {};
#pragma unroll
    for (int i = 0; i < OCTETS; ++i) {
      tops[i] = shared.tops[4 * i + threadIdx.x % 4];
      excess[0] = fmaxf(excess[0], fmaxf(logits[i][0], logits[i][2]) - tops[i].x);
      excess[1] = fmaxf(excess[1], fmaxf(logits[i][1], logits[i][3]) - tops[i].y);
    }
    const bool moves = __any_sync(ALL_LANES, barrier_any(SCORER_BARRIER, fmaxf(excess[0], excess[1]) > SLACK));
    if (moves) {
      raise(logits, factors);
#pragma unroll
      for (int i = 0; i < OCTETS; ++i) {
        const float2 factor = factors[4 * i + threadIdx.x % 4];
        tops[i] = shared.tops[4 * i + threadIdx.x % 4];
        totals[i].x *= factor.x, totals[i].y *= factor.y;
      }
    }
#pragma unroll
    for (int i = 0; i < OCTETS; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) logits[i][j] = fast_exp2(logits[i][j] - (j % 2 ? tops[i].y : tops[i].x));
      totals[i].x += logits[i][0] + logits[i][2], totals[i].y += logits[i][1] + logits[i][3];
    }
    return moves;
  }

  // Thread h finishes head h.
  INLINE void finish(StageState& state) {
    const int thread = thread_in_group_anew();
    const float total = over_keys(totals, [](float a, float b) { return a + b; });
    if (thread < HEADS)
      ((float*)state.norms)[thread] =
          finish_softmax(((float*)shared.tops)[thread], total, shared.sinks[thread], ((float*)state.lse_log2)[thread]);
    barrier_wait(SCORER_BARRIER, 1);
  }

 private:
  // Thread h gets head h's result.
  template <typename Combine>
  INLINE float over_keys(float2 (&values)[OCTETS], Combine combine) {
    const int thread = thread_in_group_anew();
    shared.by_scorer_warp[thread / 32][thread % 32] = over_rows(values, combine);
    barrier_wait(SCORER_BARRIER, 1);
    const float* found = (const float*)shared.by_scorer_warp + thread % HEADS;
    return combine(combine(found[0], found[HEADS]), combine(found[2 * HEADS], found[3 * HEADS]));
  }

  INLINE void raise(const Product& logits, float2* factors) {
    const int thread = thread_in_group_anew();
    float2 best[OCTETS];
#pragma unroll
    for (int i = 0; i < OCTETS; ++i) best[i] = {fmaxf(logits[i][0], logits[i][2]), fmaxf(logits[i][1], logits[i][3])};
    const float found = over_keys(best, larger);
    if (thread < HEADS) {
      float& top = ((float*)shared.tops)[thread];
      const float raised = fmaxf(top, found);
      ((float*)factors)[thread] = fast_exp2(top - raised);
      top = raised;
    }
    barrier_wait(SCORER_BARRIER, 1);
  }
};

// The product is not fused with what follows, so that the largest logit cancels however large it is.
INLINE void scale_logits(Product& logits, const KeyScales& scales, float scale_log2, u64 valid) {
  const float factors[2] = {scale_log2 * low_bf16(scales.growth()), scale_log2 * high_bf16(scales.growth())};
#pragma unroll
  for (int i = 0; i < 4 * OCTETS; ++i) logits[i / 4][i % 4] = __fmul_rn(logits[i / 4][i % 4], factors[i % 4 / 2]);
  if (valid == ~0ull) return;
  valid >>= held_key(0, thread_in_group_anew());
#pragma unroll
  for (int i = 0; i < 4 * OCTETS; ++i)
    if (!(valid >> i % 4 / 2 * 8 & 1)) logits[i / 4][i % 4] = minus_infinity();
}

// As a panel with a row for each head.
INLINE void store_weights(u8* panel, const Product& weights, const KeyScales& scales) {
  const int thread = thread_in_group_anew(), lane = thread % 32;
  u8* target = panel + swizzled(lane / 16 * 8 + lane % 8, thread / 32 * 2 + lane / 8 % 2);
#pragma unroll
  for (int i = 0; i < OCTETS / 2; ++i) {
    u32 pairs[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float* values = weights[2 * i + j / 2] + j % 2 * 2;
      pairs[j] = multiply_bf16(pack_bf16(values[0], values[1]), twice(scales.growth(), j % 2));
    }
    store_transposed(target + i * 16 * 128, pairs);
  }
}

INLINE void run_scorer(Work work, Shared& shared) {
  RingCursor cursor;
  fetch_query(work, shared.query[0]);
  for (bool more = true; more;) {
    const float sink = work.sink(threadIdx.x);
    SharedSoftmax softmax(shared);
    arrange_query(shared);
    if (threadIdx.x < HEADS) shared.sinks[threadIdx.x] = sink;
    barrier_wait(SCORER_BARRIER, 1);

    // If the next tile is there, the adders get this one's weights only near the end of its logits. They then have
    // the tensor cores during its softmax.
    int withheld = -1;
    const auto release = [&] {
      if (withheld >= 0) publish_to_async(), shared.states[withheld].weighed.arrive();
    };
    for (bool has_sums = false;; cursor.advance()) {
      StageState& state = shared.states[cursor.stage];
      if (!__all_sync(ALL_LANES, state.filled.has_passed(cursor.parity))) {
        release(), withheld = -1;
        state.filled.await(cursor.parity);
      }
      const u64 valid = state.valid;
      const bool last = state.last;
      const KeyScales scales(shared.tiles[cursor.stage]);
      if (__any_sync(ALL_LANES, valid != 0)) {
        Product logits = {};
        find_logits(logits, shared, shared.tiles[cursor.stage], scales, release);
        scales.pass_on(state);
        scale_logits(logits, scales, work.args.scale_log2, valid);
        const bool moved = softmax.update(logits, state.factors);
        if (threadIdx.x == 0) state.rescale = moved && has_sums;
        store_weights(shared.weights[cursor.stage], logits, scales);
        has_sums = true;
      } else {
        release();
      }
      withheld = cursor.stage;
      if (__any_sync(ALL_LANES, last)) break;
    }
    release();
    barrier_wait(SCORER_BARRIER, 1);
    if ((more = work.advance())) fetch_query(work, shared.query[0]);
    softmax.finish(shared.states[cursor.stage]);
    barrier_arrive(CONCLUDED + cursor.stage, 3);
    cursor.advance();
  }
}
