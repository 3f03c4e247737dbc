// The scorer's query for a bf16 cache, and its product with a tile of keys.
//
// The tiles leave no room for it in shared memory, so it comes round the ring ahead of them and stays in registers.
#pragma once
#include "sm90/slim_ring.cuh"

struct Query {
  static constexpr int SPANS = HEAD_DIM / 32;
  static_assert(HEADS <= 16, "more heads do not fit in registers");

  u32 spans[SPANS][OCTETS][4];

  INLINE Query(const Work&, Shared& shared, RingCursor& cursor) {
    StageState& state = shared.states[cursor.stage];
    const PanelReader reader;
    state.filled.await(cursor.parity);
#pragma unroll
    for (int span = 0; span < SPANS; ++span)
      reader.load(spans[span], shared.tiles[cursor.stage] + span / 2 * PANEL_BYTES, span % 2);
    state.weighed.arrive();
    cursor.advance();
  }

  INLINE void score(Logits& logits, const Scales&, const u8* tile, Handover handover) const {
    const int lane = threadIdx.x % 32, key = 16 * warp_in_group() + lane % 16;
    float products[2][OCTETS][4] = {};  // two sums, so that no product waits for the one before it
#pragma unroll
    for (int step = 0; step < 2 * SPANS; ++step) {
      const int odd = step % 2;
      u32 keys[4];
      load_fragments(keys, shared_address(tile) + step / 4 * PANEL_BYTES + swizzled(key, step % 4 * 2 + lane / 16));
#pragma unroll
      for (int octet = 0; octet < OCTETS; ++octet)
        mma_bf16(products[odd][octet], keys, spans[step / 2][octet][2 * odd], spans[step / 2][octet][2 * odd + 1]);
    }
    handover.pass();
#pragma unroll
    for (int i = 0; i < 2 * HELD; ++i) {
      const int k = i % 2, head = i / 2, element = 2 * k + head % 2;
      logits[k][head] = products[0][head / 2][element] + products[1][head / 2][element];
    }
  }
};
