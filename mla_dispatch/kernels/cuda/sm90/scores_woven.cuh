// The indexer's loop for four tokens, which is bound by the instructions around its products.
//
// A product has a quarter of each token's heads, in an order that gives each lane of a quad one token. So no lane needs
// another's sums, and they are still added in the order of `score_unit`.
#pragma once
#include "common/scores.cuh"

struct WovenQuery {
  const Multiplier multiplier;
  float2 gains[GROUP][COLUMNS / 8];

  INLINE WovenQuery(SharedQuery& shared) : multiplier(shared) {
    const float* own = shared.gains[threadIdx.x % 4];
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; ++i) gains[i % 4][i / 4] = ((const float2*)own)[i];
  }

  // Twice the scores of this lane's two keys, before their scales. `meanwhile` runs under the first product.
  template <class Meanwhile>
  INLINE float2 score(const u32 (&keys)[4][4], Meanwhile meanwhile) const {
    float2 parts[GROUP];
#pragma unroll
    for (int i = 0; i < GROUP; ++i) {
      Products products;
      multiplier.start(products, keys, i);
      if (i == 0) meanwhile();
      multiplier.await(products);
      parts[i] = weigh(products, gains[i]);
    }
    return {(parts[0].x + parts[1].x) + (parts[2].x + parts[3].x),
            (parts[0].y + parts[1].y) + (parts[2].y + parts[3].y)};
  }
};

INLINE void store_pair_if(bool wanted, float* target, float first, float second) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3};}" ::"r"((int)wanted),
               "l"(target), "f"(first), "f"(second));
}

INLINE void score_woven(const Arguments& a, SharedQuery& shared, const Schedule& schedule, KeyStream& stream,
                        int number, int& tile, int end) {
  const Unit unit = schedule.units[number];
  const WovenQuery query(shared);
  const int lane = threadIdx.x % 32, step = WARPGROUPS * schedule.stride;
  int position = (tile - unit.first_tile) * TILE_KEYS + warp_start() + lane / 4 * 2;
  const int length = lane % 4 < tokens_of(unit) ? unit.length : 0;
  float* out = kept(a.out + (schedule.first_token(number) + lane % 4) * a.out_stride);
  for (; tile < end; tile += step, position += step * TILE_KEYS) {
    u32 keys[4][4];
    float2 scales;
    stream.look_ahead(a, schedule);
    const bool cached = stream.take(keys, scales);
    const float2 sums = query.score(keys, [&] { stream.fill(a); });
    // A row of `out` is even, so it has room for a pair that starts at its last key.
    store_pair_if(position < length, out + position, cached ? sums.x * (scales.x / 2) : minus_infinity(),
                  cached ? sums.y * (scales.y / 2) : minus_infinity());
  }
}
