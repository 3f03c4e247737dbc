// Sparse attention for 64 heads a block, on Hopper's wgmma.
//
// Three warpgroups: the loader gathers rows into bf16 tiles, the leader computes the softmax and the left half of
// the output, and the follower computes the right half. An FP8 row is exact in bf16 only under power-of-two scales.
#include "common/attention.cuh"
#include "sm90/wgmma.cuh"

constexpr int HEADS = 64, KEYS = 64, PANELS = HEAD_DIM / 64;

using Work = Share<HEADS, KEYS>;

struct Shared {
  u8 query[PANELS][PANEL_BYTES];  // at the end, the output on its way out
  u8 tiles[2][PANELS][PANEL_BYTES];
  u8 weights[PANEL_BYTES];  // from the leader to the follower
  float2 factors[128];      // likewise, between threads of the same number
  float2 lse_log2[128];
  u64 valid[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch gives too little shared memory");

enum Barrier { FILLED = 1, EMPTIED = 3, WEIGHTS_READY = 5, WEIGHTS_TAKEN, QUERY_READY };  // the first two per tile

// Two e4m3 bytes as bf16, times `scale`. Moving the bits gives value x 2^-120 and is faster than converting.
template <int SELECTOR>
INLINE u32 dequantize_pair(u32 bytes, u32 scale) {
  u32 pair;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(bytes), "n"(SELECTOR));  // each byte, sign-extended
  pair = pair << 4 & 0x87f087f0u;
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x7b807b80u));
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(scale));
  return pair;
}

INLINE uint4 dequantize(u32 low, u32 high, u32 scale) {
  return {dequantize_pair<0x9180>(low, scale), dequantize_pair<0xb3a2>(low, scale),
          dequantize_pair<0x9180>(high, scale), dequantize_pair<0xb3a2>(high, scale)};
}

// The part of an FP8 row that one of its eight threads carries from global to shared memory.
struct RowPart {
  uint4 latent[4], rope;
  u32 scale;

  INLINE void load(const Arguments& args, int slot, int part) {
    *this = {};
    if (!args.holds(slot)) return;
    const u8* row = args.row(slot);
#pragma unroll
    for (int i = 0; i < 4; ++i) latent[i] = ((const uint4*)row)[8 * i + part];
    scale = ((const u32*)(row + LATENT))[part % 4];
    if (ROPE) rope = ((const uint4*)(row + ROPE_OFFSET))[part];
  }

  INLINE void store(u8* tile, int key, int part) const {
    const int swap = part / 4;  // two panels' threads write their halves in opposite order, on other banks
    u8* first = tile + swap * PANEL_BYTES + swizzled(key, part % 4 * 2 + swap);
    u8* second = tile + swap * PANEL_BYTES + swizzled(key, part % 4 * 2 + 1 - swap);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 pair = __byte_perm(__shfl_sync(ALL_LANES, scale, i, 4), 0, 0x3232);
      const uint4 x = latent[i];
      *(uint4*)(first + 2 * i * PANEL_BYTES) = dequantize(swap ? x.z : x.x, swap ? x.w : x.y, pair);
      *(uint4*)(second + 2 * i * PANEL_BYTES) = dequantize(swap ? x.x : x.z, swap ? x.y : x.w, pair);
    }
    if (ROPE) *(uint4*)(tile + 8 * PANEL_BYTES + swizzled(key, part)) = rope;
  }
};

INLINE void run_loader(const Work& work, Shared& shared, int thread) {
  const Arguments& args = work.args;
  const int lane = thread % 32, part = thread % 8;
  int low = work.slot(0, lane), high = work.slot(0, 32 + lane);
  int next_low = work.slot(1, lane), next_high = work.slot(1, 32 + lane);
  for (int tile = 0; tile < work.tiles; ++tile) {
    const int stage = tile % 2;
    const u64 valid = args.held_keys(low, high);
    int slots[4];
    RowPart rows[4];
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) {
      slots[pass] = __shfl_sync(ALL_LANES, pass < 2 ? low : high, pass % 2 * 16 + thread / 8);
      if (FP8) rows[pass].load(args, slots[pass], part);
    }
    low = next_low, high = next_high;
    next_low = work.slot(tile + 2, lane), next_high = work.slot(tile + 2, 32 + lane);

    if (tile >= 2) barrier_wait(EMPTIED + stage, 3);
    if (valid) {
#pragma unroll
      for (int pass = 0; pass < 4; ++pass) {
        const int key = 16 * pass + thread / 8;
        if (FP8) rows[pass].store(shared.tiles[stage][0], key, part);
        else copy_to_panels<HEAD_DIM>(shared.tiles[stage][0], key, args.row(slots[pass]), args.holds(slots[pass]));
      }
    }
    if (thread == 0) shared.valid[stage] = valid;
    if (!FP8) {
      commit_copies();
      wait_for_copies<0>();
    }
    publish_to_async();
    barrier_arrive(FILLED + stage, 2);
  }
}

INLINE void load_query(const Work& work, Shared& shared) {
#pragma unroll
  for (int pass = 0; pass < 2; ++pass) {
    const int head = 32 * pass + threadIdx.x / 8;
    const bool valid = head < work.heads;
    copy_to_panels<HEAD_DIM>(shared.query[0], head, work.query(valid ? head : 0), valid);
  }
  commit_copies();
  wait_for_copies<0>();
  publish_to_async();
  barrier_wait(QUERY_READY, 2);
}

template <typename Weights>
INLINE void add_values(float (&sums)[32][4], const Weights (&weights)[4], const u8* panels) {
  const u64 values = panel_descriptor(panels);
  wgmma_begin(sums);
#pragma unroll
  for (int i = 0; i < 16; ++i)
    wgmma_columns(sums + i % 4 * 8, weights[i / 4], values + (i % 4 * PANEL_BYTES + i / 4 * 16 * 128) / 16);
  wgmma_finish(sums);
}

// A warp's 16 heads pass through shared memory, so that they leave in whole lines.
INLINE void store_half(const Work& work, Shared& shared, const float (&sums)[32][4], int side) {
  const int thread = threadIdx.x % 128, lane = thread % 32, first_head = thread / 32 * 16;
  const float2 norms = shared.factors[thread], lse_log2 = shared.lse_log2[thread];
  const float gains[2] = {work.conclude(sums, 0, first_head + lane / 4, 2 * side, norms.x, lse_log2.x),
                          work.conclude(sums, 1, first_head + lane / 4 + 8, 2 * side, norms.y, lse_log2.y)};
  if (first_head >= work.heads) return;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    u32 pairs[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float* values = sums[2 * i + j / 2] + j % 2 * 2;
      pairs[j] = work.pack(values[0] * gains[j % 2], values[1] * gains[j % 2]);
    }
    store_fragments(shared.query[4 * side + i / 4] + swizzled(first_head + lane % 16, i % 4 * 2 + lane / 16), pairs);
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int head = first_head + i;
    const uint4 chunk = *(const uint4*)(shared.query[4 * side + lane / 8] + swizzled(head, lane % 8));
    if (head < work.heads) ((uint4*)work.output(head))[32 * side + lane] = chunk;
  }
}

INLINE void run_leader(const Work& work, Shared& shared, int thread) {
  float sums[32][4] = {};
  RunningSoftmax softmax[2];
  load_query(work, shared);
  for (int tile = 0; tile < work.tiles; ++tile) {
    const int stage = tile % 2;
    barrier_wait(FILLED + stage, 2);
    const u64 valid = shared.valid[stage];
    if (valid) {
      const u64 query = panel_descriptor(shared.query), keys = panel_descriptor(shared.tiles[stage]);
      float logits[8][4] = {};
      wgmma_begin(logits);
#pragma unroll
      for (int step = 0; step < 4 * PANELS; ++step) {
        const int offset = (step / 4 * PANEL_BYTES + step % 4 * 32) / 16;
        wgmma_rows(logits, query + offset, keys + offset);
      }
      wgmma_finish(logits);
      mask_logits(logits, valid, thread);
      const float first = softmax[0].update(logits, 0, work.args.scale_log2);
      const float second = softmax[1].update(logits, 1, work.args.scale_log2);
      u32 weights[4][4];
#pragma unroll
      for (int i = 0; i < 16; ++i)
        weights[i / 4][i % 4] = pack_bf16(logits[i / 2][i % 2 * 2], logits[i / 2][i % 2 * 2 + 1]);

      barrier_wait(WEIGHTS_TAKEN, 2);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        store_fragments(shared.weights + swizzled(thread / 32 * 16 + thread % 16, 2 * i + thread / 16 % 2), weights[i]);
      shared.factors[thread] = {first, second};
      publish_to_async();
      barrier_arrive(WEIGHTS_READY, 2);
      rescale(sums, first, second);
      add_values(sums, weights, shared.tiles[stage][0]);
    } else {
      barrier_wait(WEIGHTS_TAKEN, 2);
      barrier_arrive(WEIGHTS_READY, 2);
    }
    if (tile + 2 < work.tiles) barrier_arrive(EMPTIED + stage, 3);
  }

  float lse_log2[2];
  const float2 norms = {softmax[0].finish(lse_log2[0]), softmax[1].finish(lse_log2[1])};
  barrier_wait(WEIGHTS_TAKEN, 2);
  shared.factors[thread] = norms;
  shared.lse_log2[thread] = {lse_log2[0], lse_log2[1]};
  barrier_wait(WEIGHTS_READY, 2);
  store_half(work, shared, sums, 0);
}

INLINE void run_follower(const Work& work, Shared& shared, int thread) {
  float sums[32][4] = {};
  load_query(work, shared);
  barrier_arrive(WEIGHTS_TAKEN, 2);
  for (int tile = 0; tile < work.tiles; ++tile) {
    const int stage = tile % 2;
    barrier_wait(WEIGHTS_READY, 2);
    if (shared.valid[stage]) {
      const float2 factors = shared.factors[thread];
      rescale(sums, factors.x, factors.y);
      const u64 panel = panel_descriptor(shared.weights), weights[4] = {panel, panel + 2, panel + 4, panel + 6};
      add_values(sums, weights, shared.tiles[stage][4]);
    }
    barrier_arrive(WEIGHTS_TAKEN, 2);
    if (tile + 2 < work.tiles) barrier_arrive(EMPTIED + stage, 3);
  }
  barrier_wait(WEIGHTS_READY, 2);
  store_half(work, shared, sums, 1);
}

extern "C" __global__ void __launch_bounds__(384, 1) attend_wide(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *(Shared*)memory;
  const Work work(args);
  const int role = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0), thread = threadIdx.x % 128;
  follow_previous_kernel();
  if (role == 0) {
    grow_registers<192>();
    run_leader(work, shared, thread);
  } else if (role == 1) {
    shrink_registers<160>();
    run_follower(work, shared, thread);
  } else {
    shrink_registers<152>();
    run_loader(work, shared, thread);
  }
}
