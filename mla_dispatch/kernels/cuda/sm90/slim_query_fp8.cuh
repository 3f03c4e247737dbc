// The scorer's query for an FP8 cache, and its product with a tile of keys.
#pragma once
#include "sm90/slim_ring.cuh"

// One product for each scale tile, and the last for RoPE.
using Products = float[SCALE_TILES + 1][OCTETS][4];

// Eight threads carry a head from global to shared memory, each 16 columns of every 128.
struct QueryPart {
  uint4 latent[4][2] = {}, rope = {};

  static INLINE bool is_latent(int i) { return LATENT == 512 || 128 * i + threadIdx.x % 8 * 16 < LATENT; }

  INLINE void load(const Work& work, int head) {
    if (head >= work.heads) return;
    const uint4* source = (const uint4*)work.query(head);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (is_latent(i / 2)) latent[i / 2][i % 2] = source[i / 2 * 16 + threadIdx.x % 8 * 2 + i % 2];
    if (ROPE) rope = ((const uint4*)work.query_tail(head))[threadIdx.x % 8];
  }

  INLINE void store(Shared& shared, int head) const {
    const int part = threadIdx.x % 8;
    QueryRange range;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint4 x = latent[i / 2][i % 2];
      range.include(x.x), range.include(x.y), range.include(x.z), range.include(x.w);
    }
    range.largest = quad_max(fmaxf(range.largest, __shfl_xor_sync(ALL_LANES, range.largest, 4)));
    if (head >= HEADS) return;
    shared.unscale[head] = range.unscale();
#pragma unroll
    for (int i = 0; i < 4 && is_latent(i); ++i) {
      // A lane gets four adjacent FP8 values of a key, and a step takes two of them from each half of 16 columns.
      const uint4 a = latent[i][0], b = latent[i][1];
      u8* panel = shared.query[2 * i + part / 4];
      *(uint4*)(panel + swizzled(head, part % 4 * 2)) = {range.to_f16(a.x), range.to_f16(a.z), range.to_f16(b.x),
                                                         range.to_f16(b.z)};
      *(uint4*)(panel + swizzled(head, part % 4 * 2 + 1)) = {range.to_f16(a.y), range.to_f16(a.w), range.to_f16(b.y),
                                                             range.to_f16(b.w)};
    }
    if constexpr (ROPE) *(uint4*)(shared.query[HEAD_DIM / 64 - 1] + swizzled(head, part)) = rope;
  }
};

// A span is 32 columns, or two steps of a product. In this order, neighbouring spans add to different products.
constexpr int SPANS = LATENT / 32;
INLINE constexpr int span_at(int cursor) { return cursor % SCALE_TILES * (SPANS / SCALE_TILES) + cursor / SCALE_TILES; }

INLINE u32 key_row() {
  const int lane = threadIdx.x % 32;
  return settled((warp_in_group() * 16 + lane % 16) * PITCH + lane / 16 * 16);
}

INLINE void convert_span(u32 (&keys)[2][4], const u32 (&bytes)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint2 pairs = e4m3_to_f16(bytes[i]);
    keys[i / 2][i % 2] = pairs.x, keys[i / 2][i % 2 + 2] = pairs.y;
  }
}

INLINE const Shared& stage_query(const Work& work, Shared& shared) {
  constexpr int PASSES = (HEADS + 15) / 16;
  QueryPart parts[PASSES];
#pragma unroll
  for (int i = 0; i < PASSES; ++i) parts[i].load(work, 16 * i + threadIdx.x / 8);
  barrier_wait(SCORER_BARRIER, 1);
#pragma unroll
  for (int i = 0; i < PASSES; ++i) parts[i].store(shared, 16 * i + threadIdx.x / 8);
  if (HEADS > 16) publish_to_async();
  barrier_wait(SCORER_BARRIER, 1);
  return shared;
}

#if BLOCK_HEADS <= 16

// So few heads run fastest on mma.sync, with most of the query in registers.
struct Multiplier {
  // In spans. More would leave no room to load keys ahead.
  static constexpr int KEPT = OCTETS == 1 ? HEAD_DIM / 32 : V4 ? 8 : 12;

  const Shared& shared;
  const PanelReader reader;
  const u32 own_row = key_row();
  u32 kept[KEPT][OCTETS][4];

  INLINE Multiplier(const Shared& staged) : shared(staged) {
#pragma unroll
    for (int span = 0; span < KEPT; ++span) reader.load(kept[span], shared.query[span / 2], span % 2);
  }

  INLINE void get(u32 (&fragments)[OCTETS][4], int span) const {
    if (span >= KEPT) return reader.load(fragments, shared.query[span / 2], span % 2);
#pragma unroll
    for (int i = 0; i < 4 * OCTETS; ++i) fragments[i / 4][i % 4] = kept[span][i / 4][i % 4];
  }

  INLINE void multiply(Products& products, const u8* tile, Handover handover) const {
    const u32 row = shared_address(tile) + own_row;
#pragma unroll
    for (int cursor = 0; cursor < SPANS; ++cursor) {
      u32 bytes[4], keys[2][4], heads[OCTETS][4];
      load_fragments(bytes, row + 32 * span_at(cursor));
      get(heads, span_at(cursor));
      if (cursor + 1 == SPANS) handover.pass();
      convert_span(keys, bytes);
#pragma unroll
      for (int i = 0; i < 2 * OCTETS; ++i) {
        const int step = i / OCTETS, octet = i % OCTETS;
        mma_f16(products[cursor % SCALE_TILES][octet], keys[step], heads[octet][2 * step], heads[octet][2 * step + 1]);
      }
      if (!ROPE || cursor % 8) continue;
      get(heads, SPANS + cursor / 8);
#pragma unroll
      for (int i = 0; i < 2 * OCTETS; ++i) {
        const int step = i / OCTETS, octet = i % OCTETS;
        if (octet == 0) load_fragments(keys[step], row + ROPE_OFFSET + 8 * cursor + 32 * step);
        mma_bf16(products[SCALE_TILES][octet], keys[step], heads[octet][2 * step], heads[octet][2 * step + 1]);
      }
    }
  }
};

#else

// This query is too large for registers, and wgmma reads it where it lies.
struct Multiplier {
  static_assert(!V4, "a product for each of its scales does not fit in registers");
  static constexpr int BATCH = 2;  // spans; one batch is converted while the one before it runs

  const u64 panels;
  const u32 own_row = key_row();

  INLINE Multiplier(const Shared& staged) : panels(panel_descriptor(staged.query)) {}

  INLINE u64 at_step(int step) const { return panels + (step / 4 * HEAD_PANEL + step % 4 * 32) / 16; }

  INLINE void multiply(Products& products, const u8* tile, Handover handover) const {
    const u32 row = shared_address(tile) + own_row;
    u32 bytes[BATCH][4];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) load_fragments(bytes[i], row + 32 * span_at(i));
    pin(products);
#pragma unroll
    for (int cursor = 0; cursor < 16; cursor += BATCH) {
      const bool with_rope = ROPE && cursor % 4 == 0, last = cursor + BATCH == 16;
      u32 keys[BATCH][2][4], rope[4];
      if (with_rope) load_fragments(rope, row + ROPE_OFFSET + 8 * cursor);
#pragma unroll
      for (int i = 0; i < BATCH; ++i) convert_span(keys[i], bytes[i]);
#pragma unroll
      for (int i = 0; i < BATCH && !last; ++i) load_fragments(bytes[i], row + 32 * span_at(cursor + BATCH + i));
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2 * BATCH; ++i) {
        const int span = span_at(cursor + i % BATCH), step = i / BATCH;
        wgmma_slim_f16(products[span / 4], keys[i % BATCH][step], at_step(2 * span + step));
      }
      if (with_rope) wgmma_slim_bf16(products[SCALE_TILES], rope, at_step(LATENT / 16 + cursor / 4));
      if (!last) wgmma_commit<1>();
    }
    handover.pass();
    wgmma_finish(products);
  }
};

#endif

INLINE void read_scales(float (&scales)[SCALE_TILES], const u8* row) {
  if constexpr (V4) {
    const uint2 footer = *(const uint2*)(row + USED_BYTES);
#pragma unroll
    for (int t = 0; t < SCALE_TILES; ++t)
      scales[t] = power_of_two(__byte_perm(t < 4 ? footer.x : footer.y, 0, 0x4440 + t % 4));
  } else {
    *(float4*)scales = *(const float4*)(row + LATENT);
  }
}

struct Query {
  const Shared& shared;
  const Multiplier multiplier;
  const u32 first_key = settled(held_key(0) * PITCH);

  INLINE Query(const Work& work, Shared& staged, RingCursor&) : shared(stage_query(work, staged)), multiplier(shared) {}

  // Also gives the keys' scales.
  INLINE void score(Logits& logits, Scales& scales, const u8* tile, Handover handover) const {
    Products products = {};
    multiplier.multiply(products, tile, handover);
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      read_scales(scales[k], tile + first_key + 8 * k * PITCH);
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        float latent = 0;
#pragma unroll
        for (int t = 0; t < SCALE_TILES; ++t) latent += scales[k][t] * products[t][i / 2][2 * k + i % 2];
        logits[k][i] = latent * shared.unscale[held_head(i)] + products[SCALE_TILES][i / 2][2 * k + i % 2];
      }
    }
  }
};
