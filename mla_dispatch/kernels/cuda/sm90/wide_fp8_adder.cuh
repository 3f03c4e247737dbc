// The two warpgroups of attend_wide_fp8.cu that sum the weighted rows. A warp has a strip of 64 columns.
#pragma once
#include "sm90/wide_fp8_ring.cuh"

// A product for each 16 columns of the strip. A lane's two rows in it are adjacent columns.
using Sums = Product[4];

INLINE void rescale_heads(Sums& sums, const float2* factors) {
#pragma unroll
  for (int octet = 0; octet < OCTETS; ++octet) {
    const float2 factor = factors[4 * octet + threadIdx.x % 4];
#pragma unroll
    for (int i = 0; i < 16; ++i) sums[i / 4][octet][i % 4] *= i % 2 ? factor.y : factor.x;
  }
}

// 16 keys by 32 columns of V4's RoPE, in the order that the other strips get from ldmatrix.
INLINE void load_rope(u32 (&values)[2][4], const u8* rows, uint2 multipliers) {
  const u8* source = rows + threadIdx.x % 4 * 2 * PITCH + threadIdx.x % 32 / 4 * 4;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u8* at = source + i / 2 * 32 + i % 2 * 8 * PITCH;
    const u32 even = *(const u32*)at, odd = *(const u32*)(at + PITCH), pair = i % 2 ? multipliers.y : multipliers.x;
    values[i / 2][i % 2 * 2] = multiply_bf16(__byte_perm(even, odd, 0x5410), pair);
    values[i / 2][i % 2 * 2 + 1] = multiply_bf16(__byte_perm(even, odd, 0x7632), pair);
  }
}

// Converts 16 keys by 32 columns at a time, while the tensor cores work on those before.
INLINE void add_values(Sums& sums, const Shared& shared, int stage, int strip) {
  const u8* tile = shared.tiles[stage] + 64 * strip;
  const u32 rows = fragment_rows(tile);
  const u64 weights = panel_descriptor(shared.weights[stage]);
  const uint2* multipliers = shared.states[stage].multipliers[64 * strip / GROUP_COLUMNS][0] + threadIdx.x % 4;
  const bool is_rope = V4 && strip == ADDER_WARPS - 1;
  u32 bytes[8][4];
  uint2 pairs[4];
  const auto load = [&](int span) {
    if (span % 2 == 0) pairs[span / 2] = multipliers[4 * (span / 2)];
    load_transposed(bytes[span], rows + span / 2 * 16 * PITCH + span % 2 * 32);
  };
  load(0);
  pin(sums);
#pragma unroll
  for (int span = 0; span < 8; ++span) {
    if (span < 7) load(span + 1);
    u32 values[2][4];
    if (is_rope) {
      load_rope(values, tile + span / 2 * 16 * PITCH + span % 2 * 64, pairs[span / 2]);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 pair = i % 2 ? pairs[span / 2].y : pairs[span / 2].x;
        values[i / 2][i % 2 * 2] = dequantize<0, 2>(bytes[span][i], pair);
        values[i / 2][i % 2 * 2 + 1] = dequantize<1, 3>(bytes[span][i], pair);
      }
    }
    pin_operand(values[0]), pin_operand(values[1]);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2; ++i) wgmma_rows(sums[span % 2 * 2 + i], values[i], weights + span / 2 * 2);
    wgmma_commit<1>();
  }
  wgmma_drain(sums);
}

// Stores the summaries. Lane l gets the factors for the sums of heads 2l and 2l + 1 on their way out.
INLINE float2 conclude(const Work& work, const Sums& sums, Shared& shared, const StageState& state, int strip) {
  const int lane = thread_in_group_anew() % 32;
  const float2 norms = state.norms[lane], lse_log2 = state.lse_log2[lane];
  F16Range even, odd;
  if (work.is_part()) {
    float2 largest[OCTETS] = {};
#pragma unroll
    for (int i = 0; i < 8 * OCTETS; ++i) {
      const float* pair = sums[i % 4][i / 8] + i / 4 % 2 * 2;
      largest[i / 8] = {fmaxf(largest[i / 8].x, fabsf(pair[0])), fmaxf(largest[i / 8].y, fabsf(pair[1]))};
    }
    const float2 own = shared.by_adder_warp[strip][lane] = over_rows(largest, larger);
    barrier_wait(ADDERS_BARRIER, 2);
    const float2 other = shared.by_adder_warp[strip ^ 1][lane];
    even.include(own.x, other.x), odd.include(own.y, other.y);
  }
  work.summarize(
      2 * lane + strip % 2, strip / 2,
      strip % 2 ? Summary{lse_log2.y, odd.unscale() * norms.y} : Summary{lse_log2.x, even.unscale() * norms.x});
  return work.is_part() ? float2{even.gain(), odd.gain()} : norms;
}

// Heads pass through the warp's strip of the last tile, so that they leave in whole lines. Each takes two rows of it.
template <bool IS_PART>
INLINE void store_strip(const Work& work, const Sums& sums, float2 gains, u8* tile, int strip) {
  const int lane = thread_in_group_anew() % 32;
  const auto place = [&](int head, int half) { return tile + 64 * strip + ((head ^ 4 * half) + 32 * half) * PITCH; };
  const u32 head_stride = work.args.splits * (VALUE_DIM / 8);
  uint4* target = (uint4*)work.output(lane / 8) + 8 * strip + lane % 8;
#pragma unroll
  for (int first = 0; first < HEADS; first += 32) {
    if (first >= work.heads) return;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int octet = first / 8 + i / 2, odd = i % 2;
      const float gain = __shfl_sync(ALL_LANES, odd ? gains.y : gains.x, 4 * octet + lane % 4);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        *(u32*)(place(lane % 4 * 2, j / 2) + (i / 2 * 8 + odd) * PITCH + j % 2 * 32 + lane / 4 * 4) =
            pack_output<IS_PART>(sums[j][octet][odd] * gain, sums[j][octet][2 + odd] * gain);
    }
    __syncwarp();
    uint4 chunks[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      chunks[i] = *(const uint4*)(place(i % 2 * 4 + lane / 8, lane / 4 % 2) + i / 2 * 8 * PITCH + lane % 4 * 16);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      store_if(first + 4 * i + lane / 8 < work.heads, target + (first + 4 * i) * head_stride, chunks[i]);
  }
}

INLINE void run_adder(Work work, Shared& shared) {
  const int strip = __shfl_sync(ALL_LANES, threadIdx.x / 32 - WARPS, 0);
  RingCursor cursor;
  do {
    Sums sums = {};
    for (;; cursor.advance()) {
      StageState& state = shared.states[cursor.stage];
      state.weighed.await(cursor.parity);
      const bool has_keys = state.valid != 0, last = state.last, rescales = state.rescale;
      if (__any_sync(ALL_LANES, has_keys)) {  // a vote shows the compiler that all lanes agree
        if (__any_sync(ALL_LANES, rescales)) rescale_heads(sums, state.factors);
        add_values(sums, shared, cursor.stage, strip);
      }
      if (__any_sync(ALL_LANES, last)) break;
      state.emptied.arrive();
    }
    StageState& state = shared.states[cursor.stage];
    barrier_wait(CONCLUDED + cursor.stage, 3);
    const float2 gains = conclude(work, sums, shared, state, strip);
    if (work.is_part()) store_strip<true>(work, sums, gains, shared.tiles[cursor.stage], strip);
    else store_strip<false>(work, sums, gains, shared.tiles[cursor.stage], strip);
    publish_to_async();
    state.emptied.arrive();
    cursor.advance();
  } while (work.advance());
}
