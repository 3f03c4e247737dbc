// The lightning indexer on mma.sync. Each warp keeps the whole query in registers.
// The build also defines E4M3_PRODUCTS. Without them both sides become fp16, which is exact.
#include "common/scores_query.cuh"

#if E4M3_PRODUCTS

constexpr int STEPS = DIM / 32;

INLINE void set_query(u32 (&query)[STEPS][2], int chunk, u32 codes) { query[chunk / 2][chunk % 2] = codes; }

INLINE void multiply_step(Products& d, const u32 (&keys)[4][4], const u32 (&query)[COLUMNS / 8][STEPS][2], int step) {
#pragma unroll
  for (int i = 0; i < COLUMNS / 8; ++i) mma_e4m3(d[i], keys[step], query[i][step][0], query[i][step][1]);
}

#else

// A step is 16 columns. A lane has four adjacent ones of the keys and of the query alike, so their order is free.
constexpr int STEPS = DIM / 16;

INLINE void set_query(u32 (&query)[STEPS][2], int chunk, u32 codes) {
  const uint2 pairs = e4m3_to_f16(codes);
  query[chunk][0] = pairs.x, query[chunk][1] = pairs.y;
}

INLINE void multiply_step(Products& d, const u32 (&keys)[4][4], const u32 (&query)[COLUMNS / 8][STEPS][2], int step) {
  const uint2 upper = e4m3_to_f16(keys[step / 2][step % 2 * 2]), lower = e4m3_to_f16(keys[step / 2][step % 2 * 2 + 1]);
  const u32 pairs[4] = {upper.x, lower.x, upper.y, lower.y};
#pragma unroll
  for (int i = 0; i < COLUMNS / 8; ++i) mma_f16(d[i], pairs, query[i][step][0], query[i][step][1]);
}

#endif

struct Multiplier {
  static constexpr float UNIT = E4M3_UNIT * E4M3_UNIT;
  static constexpr bool LEAVES_GAPS = SM >= 89;  // between its products, which converting the keys fills on SM80

  u32 query[GROUP][COLUMNS / 8][STEPS][2];
  bool holds_nan[GROUP];

  INLINE Multiplier(const SharedQuery& shared) {
    const int lane = threadIdx.x % 32;
    LostNans nans[GROUP];
#pragma unroll
    for (int i = 0; i < GROUP * COLUMNS / 4; ++i) {
      const int member = i / (COLUMNS / 4), octet = i / 2 % (COLUMNS / 8), first = i % 2 * 4;
      u32 codes[4];
      load_fragments(codes, shared_address(shared.codes) + member * COLUMNS * DIM +
                                swizzled(8 * octet + lane % 8, first + lane / 8));
#pragma unroll
      for (int j = 0; j < 4; ++j) set_query(query[member][octet], first + j, codes[j]), nans[member].include(codes[j]);
    }
#pragma unroll
    for (int member = 0; member < GROUP; ++member)
      holds_nan[member] = SM < 89 && __any_sync(ALL_LANES, nans[member].any());
  }

  INLINE void start(Products& d, const u32 (&keys)[4][4], int member) const {
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; ++i) d[i / 4][i % 4] = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      LostNans nans;
#pragma unroll
      for (int i = 0; i < 8; ++i) nans.include(keys[i / 2][i % 2 * 2 + half]);
      if (nans.any() || holds_nan[member]) d[0][2 * half] = not_a_number();
    }
#pragma unroll
    for (int step = 0; step < STEPS; ++step) multiply_step(d, keys, query[member], step);
  }

  INLINE void await(Products&) const {}
};

#include "common/scores.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1) scores_mma(const __grid_constant__ Arguments a) {
  run_scores(a);
}
