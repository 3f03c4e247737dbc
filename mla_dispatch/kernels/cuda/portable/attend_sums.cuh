// The second product of attend.cu, and the results. A warp sums 64 columns over all keys.
#pragma once
#include "portable/attend_logits.cuh"

constexpr int TILE_GROUPS = KEYS / 16;

// The span whose weights this warp takes.
INLINE int summed_span() { return V4 ? warp_number() : FP8 ? warp_number() / 2 : 0; }

// A tile's, as A fragments. V4's bf16 columns would take too many registers, and are read when they are needed.
struct Values {
  static constexpr int BLOCKS = FP8 ? 2 : 4;  // of 32 bytes

  const Stage& stage;
  u32 held[TILE_GROUPS][BLOCKS][4];

  static INLINE bool are_held() { return !V4 || is_e4m3(summed_span()); }

  INLINE Values(const Stage& stage) : stage(stage) {
    const int warp = warp_number();
#pragma unroll
    for (int i = 0; i < TILE_GROUPS * BLOCKS; ++i)
      load(held[i / BLOCKS][i % BLOCKS], FP8 ? warp / 2 % 4 : warp, FP8 ? warp % 2 * 4 : 0, i / BLOCKS, i % BLOCKS);
  }

  INLINE void load(u32 (&fragment)[4], int line, int first_chunk, int group, int block) const {
    const int lane = lane_number();
    load_transposed(fragment,
                    stage.address(line, lane % 8 + lane / 16 * 8, first_chunk + lane / 8 % 2, 2 * block, group));
  }

  // Of 16 keys and 16 columns.
  template <bool E4M3>
  INLINE void get(u32 (&fragment)[4], int group, int step) const {
    if constexpr (E4M3 && FP8) {
      const u32* bytes = held[group][step / 2] + step % 2;
      const uint2 low = values_to_f16(bytes[0]), high = values_to_f16(bytes[2]);
      fragment[0] = low.x, fragment[1] = low.y, fragment[2] = high.x, fragment[3] = high.y;
    } else if constexpr (FP8) {
      load(fragment, LATENT_LINES, 0, group, step);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) fragment[i] = held[group][step][i];
    }
  }
};

struct Weights {
  u32 fragments[OCTETS][KEYS / 32][4];
  float2 decays[OCTETS];

  INLINE Weights(Shared& shared) {
    const int lane = lane_number();
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      decays[octet] = shared.decays[4 * octet + lane % 4];
#pragma unroll
      for (int i = 0; i < KEYS / 32; ++i)
        load_fragments(fragments[octet][i], shared_address(shared.weights(summed_span())) +
                                                (Shared::weights_offset(lane % 8, lane / 8) ^ 64 * i) +
                                                octet * Shared::weights_offset(8, 0));
    }
  }
};

// A part has one unit for the columns of two warps.
INLINE F16Range quarter_range(const Shared& shared, int quarter, int head) {
  return {fmaxf(shared.largest_sums[head][2 * quarter], shared.largest_sums[head][2 * quarter + 1])};
}

struct Sums {
  // Of each 16 columns, a lane has 2g and 2g + 1 from e4m3, and g and g + 8 from bf16; for heads 2t and 2t + 1.
  float of_step[4][OCTETS][4] = {};

  INLINE void add(const Weights& weights, const Values& values) {
    bool decayed = false;
#pragma unroll
    for (const float2& decay : weights.decays) decayed |= decay.x != 1 || decay.y != 1;
    if (__any_sync(ALL_LANES, decayed)) {
#pragma unroll
      for (int i = 0; i < 16 * OCTETS; ++i)
        of_step[i / 4 % 4][i / 16][i % 4] *= i % 2 ? weights.decays[i / 16].y : weights.decays[i / 16].x;
    }
    if (is_e4m3(summed_span())) multiply<true>(weights, values);
    else multiply<false>(weights, values);
  }

  INLINE void publish_range(Shared& shared) const {
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; ++i) {
      F16Range range;
#pragma unroll
      for (const auto& sums : of_step) range.include(sums[i / 2][i % 2], sums[i / 2][i % 2 + 2]);
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2)
        range.largest = fmaxf(range.largest, __shfl_xor_sync(ALL_LANES, range.largest, distance));
      if (lane_number() < 4) shared.largest_sums[held_head(i)][warp_number()] = range.largest * unit();
    }
  }

  template <bool PART>
  INLINE void store(const Work& work, const Shared& shared) const {
    const int warp = warp_number(), g = lane_number() / 4;
    const bool e4m3 = is_e4m3(summed_span());
    u32* output = (u32*)work.output(0) + 32 * warp + (e4m3 ? g : g / 2 + g % 2 * 4);
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; ++i) {
      const int head = held_head(i);
      const float gain = (PART ? quarter_range(shared, warp / 2, head).gain() : shared.norms[head]) * unit();
      u32* row = output + head * (PART ? work.args.splits : 1) * (VALUE_DIM / 2);
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const float low = of_step[step][i / 2][i % 2] * gain, high = of_step[step][i / 2][i % 2 + 2] * gain;
        u32 pair = PART ? pack_f16(low, high) : pack_bf16(low, high);
        if (!e4m3) pair = __byte_perm(pair, __shfl_xor_sync(ALL_LANES, pair, 4), g % 2 ? 0x3276 : 0x5410);
        store_if(head < work.heads, row + 8 * step, pair);
      }
    }
  }

 private:
  static INLINE int held_head(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }
  static INLINE float unit() { return is_e4m3(summed_span()) ? E4M3_UNIT / WEIGHT_GAIN : 1; }

  template <bool E4M3>
  INLINE void multiply(const Weights& weights, const Values& values) {
#pragma unroll
    for (int i = 0; i < 4 * TILE_GROUPS; ++i) {
      const int group = i / 4, step = i % 4;
      u32 fragment[4];
      values.get<E4M3>(fragment, group, step);
#pragma unroll
      for (int octet = 0; octet < OCTETS; ++octet) {
        const u32* pairs = weights.fragments[octet][group / 2] + group % 2 * 2;
        if (E4M3) mma_f16(of_step[step][octet], fragment, pairs[0], pairs[1]);
        else mma_bf16(of_step[step][octet], fragment, pairs[0], pairs[1]);
      }
    }
  }
};
