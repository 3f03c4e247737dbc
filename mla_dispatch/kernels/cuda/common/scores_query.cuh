// How a block of an indexer brings a unit's query to shared memory, in e4m3.
#pragma once
#include "common/mma.cuh"
#include "common/scores_schedule.cuh"

constexpr int COLUMNS = HEADS <= 16 ? 16 : HEADS <= 32 ? 32 : 64;  // heads, padded
constexpr int QUERY_CHUNKS = COLUMNS * DIM / 16, CHUNKS_EACH = (QUERY_CHUNKS + THREADS - 1) / THREADS;

// Of a warp's 16 keys with one token's heads.
using Products = float[COLUMNS / 8][4];

struct SharedQuery {
  u8 codes[GROUP * COLUMNS * DIM];  // the products' right operands, one after another
  float gains[GROUP][COLUMNS + 4];  // padded, so that tokens start in different banks
};

// threadIdx.x, for what is done once a unit. The compiler cannot work that out early, and hold it in registers that the
// loop over tiles needs.
INLINE u32 fresh_thread() { return WEAVES ? __shfl_sync(ALL_LANES, threadIdx.x, threadIdx.x) : threadIdx.x; }

INLINE void prefetch_query(const Arguments& a, i64 token, int tokens) {
  constexpr int TOKEN_BYTES = HEADS * DIM * (QUANTIZE ? 2 : 1);
#pragma unroll
  for (int i = 0; i * 128 * THREADS < GROUP * TOKEN_BYTES; ++i) {
    const int at = 128 * (i * THREADS + threadIdx.x);
    if (at < tokens * TOKEN_BYTES) prefetch(a.q + token * TOKEN_BYTES + at);
  }
  if (8 * threadIdx.x < tokens * HEADS) prefetch(a.weights + token * HEADS + 8 * threadIdx.x);
}

// One thread's share of a unit's query: 16 values of a head, CHUNKS_EACH times for each token.
struct Query {
  uint4 values[GROUP][CHUNKS_EACH][QUANTIZE ? 2 : 1] = {};
  float weights[GROUP][CHUNKS_EACH] = {};
  bool woven;
  u32 thread = fresh_thread();

  INLINE Query(const Arguments& a, const Schedule& schedule, int unit)
      : Query(a, schedule.first_token(unit), tokens_of(schedule.units[unit]), is_woven(schedule.units[unit])) {}

  INLINE Query(const Arguments& a, i64 token, int tokens, bool woven) : woven(woven) {
#pragma unroll
    for (int member = 0; member < GROUP; ++member)
#pragma unroll
      for (int i = 0; i < CHUNKS_EACH; ++i) {
        const u32 chunk = thread + i * THREADS;
        if (member >= tokens || chunk >= HEADS * 8) continue;
        const uint4* source = (const uint4*)a.q + ((token + member) * HEADS * 8 + chunk) * (QUANTIZE ? 2 : 1);
        values[member][i][0] = __ldcg(source);
        if (QUANTIZE) values[member][i][QUANTIZE] = __ldcg(source + 1);
        weights[member][i] = __ldcg(a.weights + (token + member) * HEADS + chunk / 8);
      }
  }

  // As `quantize_index` in formats/index.py. Eight lanes hold a head.
  static INLINE float quantize(uint4& codes, const uint4& low, const uint4& high) {
    const u32 pairs[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    float x[16], amax = 1e-4f;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      x[i] = i % 2 ? high_bf16(pairs[i / 2]) : low_bf16(pairs[i / 2]);
      amax = fmaxf(amax, fabsf(x[i]));
    }
    amax = quad_max(amax);
    const u32 bits = __float_as_uint(fmaxf(amax, __shfl_xor_sync(ALL_LANES, amax, 4)));
    const u32 exponent = bits < 0x7f800000u ? ((bits + 0x1fffff) >> 23) - 8 : 253;  // 448 is 1.75 x 2^8
    const float inverse = power_of_two(254 - exponent);
    u32 words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      words[i] = pack_e4m3(x[4 * i] * inverse, x[4 * i + 1] * inverse, x[4 * i + 2] * inverse, x[4 * i + 3] * inverse);
    codes = {words[0], words[1], words[2], words[3]};
    return power_of_two(exponent);
  }

  INLINE void store(SharedQuery& shared) const {
#pragma unroll
    for (int member = 0; member < GROUP; ++member)
#pragma unroll
      for (int i = 0; i < CHUNKS_EACH; ++i) {
        const u32 chunk = thread + i * THREADS, head = chunk / 8;
        if (chunk >= QUERY_CHUNKS) continue;
        uint4 codes = values[member][i][0];
        const float scale = QUANTIZE ? quantize(codes, values[member][i][0], values[member][i][QUANTIZE]) : 1;
        const u32 product = woven ? head % 8 / 2 : member, column = woven ? (head & ~6) + 2 * member : head;
        *(uint4*)(shared.codes + swizzled(product * COLUMNS + column, chunk % 8)) = codes;
        if (chunk % 8 == 0) shared.gains[member][head] = weights[member][i] * scale;
      }
  }
};
