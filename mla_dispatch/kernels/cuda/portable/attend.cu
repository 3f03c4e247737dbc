// Sparse attention for 16 heads a block, on mma.sync.
//
// Rows are gathered by asynchronous copies and stay in the cache's format in shared memory. Each of the four
// warps owns 128 latent columns, which is one FP8 scale tile: it holds that slice of the query and of the output
// in registers, and the warps add up their partial logits through shared memory.
// The build also defines BLOCKS_PER_SM.
#include "common/rows.cuh"

constexpr int HEADS = 16, KEYS = 32, WARPS = 4;
constexpr int SLICE_BYTES = FP8 ? 128 : 256;

using Work = Share<HEADS, KEYS>;

struct Shared {
  u8 tiles[STAGES][KEYS * PITCH];
  float4 partial_logits[WARPS][4][32];
  u32 valid[STAGES];  // bit k: key k of that tile is in the cache
  Mbarrier filled[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch gives too little shared memory");

// A warp's slice of the query, as A fragments.
struct Query {
  u32 latent[8][4] = {}, rope[4] = {};
  float unscale[2];

  INLINE Query(const Work& work, int warp, int lane) {
    const int t = lane % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = lane / 4 + 8 * half;
      if (head >= work.heads) continue;
      const u32 *pairs = (const u32*)work.query(head), *tail = (const u32*)work.query_tail(head);
#pragma unroll
      for (int step = 0; step < 8; ++step) {
        const u32* source = pairs + 64 * warp + 8 * step;
        // A lane gets four adjacent FP8 values of a key, so it takes the same four columns of the query.
        const uint2 x = FP8 ? ((const uint2*)source)[t] : uint2{source[t], source[t + 4]};
        latent[step][half] = x.x;
        latent[step][half + 2] = x.y;
      }
      if (ROPE) {
        rope[half] = tail[8 * warp + t];
        rope[half + 2] = tail[8 * warp + t + 4];
      }
    }
  }

  INLINE void to_f16() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      QueryRange range;
#pragma unroll
      for (int i = 0; i < 16; ++i) range.include(latent[i / 2][half + i % 2 * 2]);
      range.largest = quad_max(range.largest);
      unscale[half] = range.unscale();
#pragma unroll
      for (int i = 0; i < 16; ++i) latent[i / 2][half + i % 2 * 2] = range.to_f16(latent[i / 2][half + i % 2 * 2]);
    }
  }
};

// Starts the copy of a tile whose key k is in lane k's `slot`.
INLINE void fetch_tile(const Pool& pool, Shared& shared, int stage, int slot) {
  const u32 valid = __ballot_sync(ALL_LANES, pool.holds(slot));
  if (threadIdx.x == 0) shared.valid[stage] = valid;
  shared.filled[stage].arrive(valid ? KEYS / WARPS : 0);
  const int lane = threadIdx.x % 32;
  if (valid && lane / (KEYS / WARPS) == threadIdx.x / 32)
    copy_row(pool, shared.tiles[stage] + lane * PITCH, slot, shared.filled[stage]);
  __syncwarp();
}

INLINE void add_bf16_logits(float (&logits)[4][4], const u32 (&query)[4], u32 address) {
  u32 low[4], high[4];
  load_fragments(low, address);
  load_fragments(high, address + 16);
#pragma unroll
  for (int i = 0; i < 4; ++i) mma_bf16(logits[i], query, low[i], high[i]);
}

INLINE void add_fp8_logits(float (&logits)[4][4], const u32 (&query)[4], u32 address) {
  u32 bytes[4];
  load_fragments(bytes, address);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint2 key = e4m3_to_f16(bytes[i]);
    mma_f16(logits[i], query, key.x, key.y);
  }
}

// For FP8, fragments 2i and 2i + 1 hold the even and the odd columns of the slice's i-th 16.
INLINE void add_values(float (&sums)[16][4], const u32 (&weights)[2][4], u32 slice) {
#pragma unroll
  for (int step = 0; step < SLICE_BYTES / 16; ++step) {
    u32 raw[4];
    load_transposed(raw, slice + 16 * step);
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      if constexpr (FP8) {
        const uint2 low = values_to_f16(raw[2 * k]);
        const uint2 high = values_to_f16(raw[2 * k + 1]);
        mma_f16(sums[2 * step], weights[k], low.x, high.x);
        mma_f16(sums[2 * step + 1], weights[k], low.y, high.y);
      } else {
        mma_bf16(sums[step], weights[k], raw[2 * k], raw[2 * k + 1]);
      }
    }
  }
}

INLINE void sum_over_warps(float (&logits)[4][4], Shared& shared, int warp, int lane) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    shared.partial_logits[warp][i][lane] = {logits[i][0], logits[i][1], logits[i][2], logits[i][3]};
  __syncthreads();
  // (a + b) + (c + d) is the same sum in every warp, whichever of the four is its own.
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float4 b = shared.partial_logits[warp ^ 1][i][lane];
    const float4 c = shared.partial_logits[warp ^ 2][i][lane];
    const float4 d = shared.partial_logits[warp ^ 3][i][lane];
    logits[i][0] = __fadd_rn(logits[i][0], b.x) + (c.x + d.x);
    logits[i][1] = __fadd_rn(logits[i][1], b.y) + (c.y + d.y);
    logits[i][2] = __fadd_rn(logits[i][2], b.z) + (c.z + d.z);
    logits[i][3] = __fadd_rn(logits[i][3], b.w) + (c.w + d.w);
  }
}

struct Accumulator {
  float sums[16][4] = {};
  RunningSoftmax softmax[2];
  ScaleRange scale_range;

  INLINE void add_tile(const Query& query, Shared& shared, int stage, float scale_log2) {
    const u8* tile = shared.tiles[stage];
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const u32 row = shared_address(tile) + lane * PITCH, slice = row + SLICE_BYTES * warp;
    const auto scale_of = [&](int i) {  // the lane's i-th key
      return *(const float*)(tile + (i / 2 * 8 + lane % 4 * 2 + i % 2) * PITCH + LATENT + 4 * warp);
    };
    float logits[4][4] = {}, shrink = 1;
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      if (FP8) add_fp8_logits(logits, query.latent[step], slice + 16 * step);
      else add_bf16_logits(logits, query.latent[step], slice + 32 * step);
    }
    if (FP8) {
      const u32 largest = *(const u32*)(tile + lane * PITCH + LATENT + 4 * warp) & 0x7fffffff;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float scale = scale_of(i);
        logits[i / 2][i % 2] *= scale * query.unscale[0];
        logits[i / 2][i % 2 + 2] *= scale * query.unscale[1];
      }
      shrink = scale_range.include(__reduce_max_sync(ALL_LANES, largest));
    }
    if (ROPE) add_bf16_logits(logits, query.rope, row + ROPE_OFFSET + 32 * warp);
    sum_over_warps(logits, shared, warp, lane);

    mask_logits(logits, shared.valid[stage], lane);
    const float first = softmax[0].update(logits, 0, scale_log2), second = softmax[1].update(logits, 1, scale_log2);

    const float gain = scale_range.gain();
    u32 weights[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float* p = logits[i / 2] + i % 2 * 2;
      weights[i / 4][i % 4] = FP8 ? pack_f16(p[0] * (scale_of(i & 6) * gain), p[1] * (scale_of(i | 1) * gain))
                                  : pack_bf16(p[0], p[1]);
    }
    rescale(sums, first * shrink, second * shrink);
    add_values(sums, weights, slice);
  }

  INLINE void store(const Work& work) const {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = lane / 4 + 8 * half;
      float lse_log2;
      const float norm = softmax[half].finish(work.sink(head), lse_log2) * (FP8 ? scale_range.unit() : 1);
      const float gain = work.conclude(sums, half, head, warp, norm, lse_log2);
      if (head >= work.heads) continue;
      u8* output = work.output(head);
#pragma unroll
      for (int i = 0; i < 16; i += 2) {
        const float a = sums[i][2 * half] * gain, b = sums[i][2 * half + 1] * gain;
        const float c = sums[i + 1][2 * half] * gain, d = sums[i + 1][2 * half + 1] * gain;
        const int column = 128 * warp + 8 * i + lane % 4 * (FP8 ? 4 : 2);
        if (FP8) {
          *(uint2*)(output + 2 * column) = {work.pack(a, c), work.pack(b, d)};
        } else {
          *(u32*)(output + 2 * column) = work.pack(a, b);
          *(u32*)(output + 2 * (column + 8)) = work.pack(c, d);
        }
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS_PER_SM) attend(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(128) u8 memory[];
  Shared& shared = *(Shared*)memory;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const Work work(args);
  if (threadIdx.x < STAGES) shared.filled[threadIdx.x].initialize(WARPS), publish_to_async();
  __syncthreads();
  follow_previous_kernel();

  int slots[STAGES];
#pragma unroll
  for (int stage = 0; stage < STAGES; ++stage) slots[stage] = work.slot(stage, lane);
  Query query(work, warp, lane);
#pragma unroll
  for (int stage = 0; stage < STAGES - 1; ++stage) fetch_tile(work.pool(stage), shared, stage, slots[stage]);
  if (FP8) query.to_f16();

  Accumulator accumulator;
  int next_slot = slots[STAGES - 1], free_stage = STAGES - 1;
  RingCursor cursor;
  for (int tile = 0; tile < work.tiles; ++tile, cursor.advance()) {
    __syncthreads();
    const int slot = next_slot;
    next_slot = work.slot(tile + STAGES, lane);
    fetch_tile(work.pool(tile + STAGES - 1), shared, free_stage, slot);
    shared.filled[cursor.stage].await(cursor.parity);
    if (shared.valid[cursor.stage]) accumulator.add_tile(query, shared, cursor.stage, args.scale_log2);
    free_stage = cursor.stage;
  }
  accumulator.store(work);
}
