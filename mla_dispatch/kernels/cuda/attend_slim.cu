// Sparse attention over an FP8 cache for 8 or 16 heads a block, on Hopper's wgmma.
//
// wgmma wants 64 rows, which so few heads cannot fill. Both products are therefore transposed: keys, then latent
// columns, are the rows, converted from e4m3 straight into registers, and the heads are the columns.
// The build also defines BLOCK_HEADS and STAGES.
#include "rows.cuh"
#include "wgmma.cuh"

constexpr int HEADS = BLOCK_HEADS, KEYS = 64, WARPS = 4, SCALE_TILES = 4;
constexpr int OCTETS = HEADS / 8;
constexpr int HELD = HEADS / 4;  // heads a lane holds: two of each eight
constexpr int BATCH = 4;         // products in progress together
constexpr int HEAD_PANEL = HEADS * 128;

using Work = Share<HEADS, KEYS>;

struct Shared {
  u8 query[HEAD_DIM / 64][HEAD_PANEL];
  u8 weights[SCALE_TILES][HEAD_PANEL];  // the probabilities, once times each tile's scales
  union {
    u8 tiles[STAGES][KEYS * PITCH];
    Work::Partial partial;
  };
  float4 by_warp[HEADS];  // on its way to a maximum or a sum
  uint4 scale_by_warp;
  float unscale[HEADS];
  u64 valid[STAGES];  // bit k: key k of that tile is in the cache
  Arrivals<STAGES> arrivals;
};
static_assert(FP8 && sizeof(Shared) <= SHARED_BYTES, "the launch gives too little shared memory");

INLINE int held_head(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }

INLINE int2 slots_of(const Work& work, int tile) {
  return {work.slot(tile, threadIdx.x % 32), work.slot(tile, 32 + threadIdx.x % 32)};
}

INLINE void fetch_tile(const Arguments& args, Shared& shared, int stage, int2 slots) {
  const u64 valid =
      __ballot_sync(ALL_LANES, args.holds(slots.x)) | (u64)__ballot_sync(ALL_LANES, args.holds(slots.y)) << 32;
  if (threadIdx.x == 0) shared.valid[stage] = valid;
  shared.arrivals.expect(stage, valid ? KEYS : 0);
  if (valid) {
    shared.arrivals.gather(stage, args, shared.tiles[stage], slots.x);
    shared.arrivals.gather(stage, args, shared.tiles[stage] + 32 * PITCH, slots.y);
  }
}

// Eight threads carry a head from global to shared memory, each 16 columns of every 128.
struct QueryPart {
  uint4 latent[SCALE_TILES][2] = {}, rope = {};

  INLINE void load(const Work& work, int head) {
    if (head >= work.heads) return;
    const uint4* source = (const uint4*)work.query(head);
#pragma unroll
    for (int i = 0; i < 8; ++i) latent[i / 2][i % 2] = __ldg(source + i / 2 * 16 + threadIdx.x % 8 * 2 + i % 2);
    if (ROPE) rope = __ldg(source + LATENT / 8 + threadIdx.x % 8);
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
    for (int tile = 0; tile < SCALE_TILES; ++tile) {
      // A lane gets four adjacent FP8 values of a key, and wgmma takes two of them from each half of 16 columns.
      const uint4 a = latent[tile][0], b = latent[tile][1];
      u8* panel = shared.query[2 * tile + part / 4];
      *(uint4*)(panel + swizzled(head, part % 4 * 2)) = {range.to_f16(a.x), range.to_f16(a.z), range.to_f16(b.x),
                                                         range.to_f16(b.z)};
      *(uint4*)(panel + swizzled(head, part % 4 * 2 + 1)) = {range.to_f16(a.y), range.to_f16(a.w), range.to_f16(b.y),
                                                             range.to_f16(b.w)};
    }
    if constexpr (ROPE) *(uint4*)(shared.query[HEAD_DIM / 64 - 1] + swizzled(head, part)) = rope;
  }
};

// One product for each scale tile, and the last for RoPE. A batch is converted while the one before it runs.
INLINE void multiply_keys(float (&products)[SCALE_TILES + 1][OCTETS][4], const Shared& shared, const u8* tile) {
  const int lane = threadIdx.x % 32;
  const u32 row = shared_address(tile) + (threadIdx.x / 32 * 16 + lane % 16) * PITCH + lane / 16 * 16;
  const u64 query = panel_descriptor(shared.query);
  pin(products);
#pragma unroll
  for (int done = 0; done < 16; done += BATCH) {
    const int first = done % SCALE_TILES, quarter = done / SCALE_TILES;
    u32 keys[2][BATCH][4], rope[4];
#pragma unroll
    for (int t = 0; t < BATCH; ++t) {
      u32 bytes[4];
      load_fragments(bytes, row + 128 * (first + t) + 32 * quarter);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint2 pairs = e4m3_to_f16(bytes[i]);
        keys[i / 2][t][i % 2] = pairs.x, keys[i / 2][t][i % 2 + 2] = pairs.y;
      }
    }
    if (ROPE && first == 0) load_fragments(rope, row + ROPE_OFFSET + 32 * quarter);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2 * BATCH; ++i) {
      const int t = first + i % BATCH, step = 8 * t + 2 * quarter + i / BATCH;
      wgmma_slim_f16(products[t], keys[i / BATCH][i % BATCH], query + (step / 4 * HEAD_PANEL + step % 4 * 32) / 16);
    }
    if (ROPE && first == 0) wgmma_slim_bf16(products[SCALE_TILES], rope, query + (8 * HEAD_PANEL + 32 * quarter) / 16);
    if (done + BATCH < 16) wgmma_commit<1>();
  }
  wgmma_finish(products);
}

// In sums[m], a lane holds columns 64m + 16 warp + 2 (lane / 4) in elements 0 and 1, and the next in 2 and 3.
INLINE void add_values(float (&sums)[8][OCTETS][4], const Shared& shared, const u8* tile) {
  const u32 row = shared_address(tile) + threadIdx.x % 32 * PITCH + threadIdx.x / 32 * 16;
  const u64 weights = panel_descriptor(shared.weights);
  pin(sums);
#pragma unroll
  for (int done = 0; done < 16; done += BATCH) {
    const int first = done % 8, half = done / 8;
    u32 values[2][BATCH][4];
#pragma unroll
    for (int m = 0; m < BATCH; ++m) {
      u32 bytes[4];
      load_transposed(bytes, row + 32 * half * PITCH + 64 * (first + m));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint2 pairs = values_to_f16(bytes[i]);
        values[i / 2][m][i % 2 * 2] = pairs.x, values[i / 2][m][i % 2 * 2 + 1] = pairs.y;
      }
    }
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2 * BATCH; ++i) {
      const int m = first + i % BATCH, step = 2 * half + i / BATCH;
      wgmma_slim_f16(sums[m], values[i / BATCH][i % BATCH], weights + (m / 2 * HEAD_PANEL + 32 * step) / 16);
    }
    if (done + BATCH < 16) wgmma_commit<1>();
  }
  wgmma_finish(sums);
}

// Combines each held head's value over the lanes of this warp, and leaves that for the other warps.
template <typename Combine>
INLINE void publish_by_warp(Shared& shared, const float (&values)[HELD], Combine combine) {
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    float value = values[i];
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2)
      value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    if (threadIdx.x % 32 < 4) (&shared.by_warp[held_head(i)].x)[threadIdx.x / 32] = value;
  }
  __syncthreads();
}

struct Accumulator {
  float sums[8][OCTETS][4] = {};
  RunningSoftmax softmax[HELD];
  ScaleRange scale_range;

  INLINE void add_tile(Shared& shared, int stage, float scale_log2) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const u8* tile = shared.tiles[stage];
    float products[SCALE_TILES + 1][OCTETS][4] = {};
    multiply_keys(products, shared, tile);

    alignas(16) float scales[2][SCALE_TILES];
    float logits[2][HELD], best[HELD], largest_scale = 0;
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      const int key = 16 * warp + 8 * k + lane / 4;
      const bool valid = shared.valid[stage] >> key & 1;
      *(float4*)scales[k] = *(const float4*)(tile + key * PITCH + LATENT);
#pragma unroll
      for (int t = 0; t < SCALE_TILES; ++t) largest_scale = fmaxf(largest_scale, fabsf(scales[k][t]));
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
        float latent = 0;
#pragma unroll
        for (int t = 0; t < SCALE_TILES; ++t) latent += scales[k][t] * products[t][i / 2][2 * k + i % 2];
        const float logit = latent * shared.unscale[held_head(i)] + products[SCALE_TILES][i / 2][2 * k + i % 2];
        logits[k][i] = valid ? logit : minus_infinity();
        best[i] = k ? fmaxf(logits[0][i], logits[1][i]) : 0;
      }
    }
    (&shared.scale_by_warp.x)[warp] = __reduce_max_sync(ALL_LANES, __float_as_uint(largest_scale));
    publish_by_warp(shared, best, [](float a, float b) { return fmaxf(a, b); });

    const uint4 largest = shared.scale_by_warp;
    const float shrink = scale_range.include(max(max(largest.x, largest.y), max(largest.z, largest.w)));
    float factors[HELD];
    bool changed = false;
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const float4 x = shared.by_warp[held_head(i)];
      factors[i] = shrink * softmax[i].raise(fmaxf(fmaxf(x.x, x.y), fmaxf(x.z, x.w)), scale_log2);
      changed |= factors[i] != 1;
      logits[0][i] = softmax[i].weigh(logits[0][i], scale_log2);
      logits[1][i] = softmax[i].weigh(logits[1][i], scale_log2);
    }
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; ++i) {
      const int octet = i / 2, first_tile = i % 2 * 2;
      u32 blocks[4];
#pragma unroll
      for (int b = 0; b < 4; ++b) {
        const float scale = scales[b % 2][first_tile + b / 2] * scale_range.gain();
        blocks[b] = pack_f16(logits[b % 2][2 * octet] * scale, logits[b % 2][2 * octet + 1] * scale);
      }
      store_transposed(shared.weights[first_tile + lane / 16] + swizzled(8 * octet + lane % 8, 2 * warp + lane / 8 % 2),
                       blocks);
    }
    publish_to_wgmma();
    if (__any_sync(ALL_LANES, changed)) {
#pragma unroll
      for (int i = 0; i < 32 * OCTETS; ++i)
        sums[i / 4 / OCTETS][i / 4 % OCTETS][i % 4] *= factors[i / 4 % OCTETS * 2 + i % 2];
    }
    __syncthreads();
    add_values(sums, shared, tile);
  }

  INLINE void store(const Work& work, Shared& shared) const {
    float totals[HELD];
#pragma unroll
    for (int i = 0; i < HELD; ++i) totals[i] = softmax[i].total;
    // Its barrier also says that every warp is done with the memory that `partial` reuses.
    publish_by_warp(shared, totals, [](float a, float b) { return a + b; });
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const int head = held_head(i), column = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 * 2;
      if (head >= work.heads) continue;
      const float4 x = shared.by_warp[head];
      float lse_log2;
      const float norm = softmax[i].finish(x.x + x.y + x.z + x.w, lse_log2) * scale_range.unit();
      if (threadIdx.x < 4) work.store_lse(shared.partial, head, lse_log2);
#pragma unroll
      for (int m = 0; m < 8; ++m) {
        const float a = sums[m][i / 2][i % 2] * norm, b = sums[m][i / 2][i % 2 + 2] * norm;
        if (work.args.splits > 1) *(float2*)(shared.partial.rows[head] + 64 * m + column) = {a, b};
        else *(u32*)(work.output(head) + 2 * (64 * m + column)) = pack_bf16(a, b);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS) attend_slim(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *(Shared*)memory;
  const Work work(args);
  shared.arrivals.initialize();
  wait_for_previous_kernel();

  int2 slots[STAGES];
  QueryPart query;
#pragma unroll
  for (int stage = 0; stage < STAGES; ++stage) slots[stage] = slots_of(work, stage);
  query.load(work, threadIdx.x / 8);
#pragma unroll
  for (int stage = 0; stage < STAGES - 1; ++stage) fetch_tile(args, shared, stage, slots[stage]);
  query.store(shared, threadIdx.x / 8);
  publish_to_wgmma();

  Accumulator accumulator;
  int2 next_slots = slots[STAGES - 1];
  for (int tile = 0, stage = 0, free_stage = STAGES - 1; tile < work.tiles; ++tile) {
    const int2 fetched = next_slots;
    next_slots = slots_of(work, tile + STAGES);
    __syncthreads();
    fetch_tile(args, shared, free_stage, fetched);
    shared.arrivals.await(stage, tile);
    if (shared.valid[stage]) accumulator.add_tile(shared, stage, args.scale_log2);
    free_stage = stage;
    stage = stage + 1 == STAGES ? 0 : stage + 1;
  }
  accumulator.store(work, shared);
  if (args.splits > 1) work.merge<32 * WARPS>(shared.partial);
}
