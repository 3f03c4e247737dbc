// Sparse attention for 8 or 16 heads a block, on mma.sync and cp.async, within 99 KiB of shared memory.
//
// Two teams of four warps each take half of every tile, and join their results at the end. A warp owns 128 columns:
// it holds that slice of the query and of the output in registers, and a team adds up its partial logits through
// shared memory. By then the values are in registers too, so a stage spends most of its time being filled.
#include "portable/attend_span.cuh"

// One half's sums, which a warp leaves for its twin in the other team.
struct Handover {
  float4 sums[8][32];
  float4 summary[32];  // the softmax's top and total, and each span's unit
};

struct TeamMemory {
  union {
    Stage stages[STAGES];
    Handover handovers[WARPS];
  };
  float4 partial_logits[WARPS][GROUPS * HALVES][32];
};
static_assert(TEAMS * sizeof(TeamMemory) <= SHARED_BYTES, "the launch gives too little shared memory");

INLINE void publish_logits(const Logits& logits, TeamMemory& memory) {
#pragma unroll
  for (int i = 0; i < GROUPS * HALVES; ++i) {
    const float *low = logits[i / HALVES * 2] + i % HALVES * 2, *high = logits[i / HALVES * 2 + 1] + i % HALVES * 2;
    memory.partial_logits[warp_in_team()][i][threadIdx.x % 32] = {low[0], low[1], high[0], high[1]};
  }
}

// (a + b) + (c + d) is the same sum in every warp, whichever of the four is its own.
INLINE void add_other_warps(Logits& logits, const TeamMemory& memory) {
#pragma unroll
  for (int i = 0; i < GROUPS * HALVES; ++i) {
    const auto of = [&](int other) { return memory.partial_logits[warp_in_team() ^ other][i][threadIdx.x % 32]; };
    const float4 b = of(1), c = of(2), d = of(3);
    float *low = logits[i / HALVES * 2] + i % HALVES * 2, *high = logits[i / HALVES * 2 + 1] + i % HALVES * 2;
    low[0] = __fadd_rn(low[0], b.x) + (c.x + d.x), low[1] = __fadd_rn(low[1], b.y) + (c.y + d.y);
    high[0] = __fadd_rn(high[0], b.z) + (c.z + d.z), high[1] = __fadd_rn(high[1], b.w) + (c.w + d.w);
  }
}

// One warp's columns.
struct Slice {
  Span spans[SPANS];
  u32 rope[4] = {};  // a quarter of the query's RoPE part, where that is no part of the values
  RunningSoftmax softmax[HALVES];

  INLINE Slice(const QuerySource& source) {
#pragma unroll
    for (int i = 0; i < SPANS; ++i) spans[i].load_query(source, i);
    if (HEAD_DIM > VALUE_DIM) source.load(rope, 8, false);
  }

  template <typename Refill>
  INLINE void add_tile(TeamMemory& memory, const Stage& stage, u32 valid, float scale_log2, Refill refill) {
    Logits logits = {};
    Values values[SPANS];
    if (HEAD_DIM > VALUE_DIM) add_bf16_logits(logits, rope, stage, LATENT_PANELS, warp_in_team());
#pragma unroll
    for (int i = 0; i < SPANS; ++i) spans[i].score(logits, values[i], stage);
    publish_logits(logits, memory);
    team_sync();
    add_other_warps(logits, memory);
    float shrinks[4 * GROUPS];
#pragma unroll
    for (int i = 0; i < 4 * GROUPS; ++i) {
      shrinks[i] = 1;
      if (!FP8) continue;
      const float last = spans[SPANS - 1].is_e4m3() ? values[SPANS - 1].scales[i] : 0;
      const KeyRange range(fmaxf(fabsf(values[0].scales[i]), fabsf(last)));
      shrinks[i] = range.shrink();
#pragma unroll
      for (int s = 0; s < SPANS; ++s)
        values[s].scales[i] = s == 0 || spans[s].is_e4m3() ? values[s].scales[i] * shrinks[i] * WEIGHT_GAIN : shrinks[i];
#pragma unroll
      for (int half = 0; half < HALVES; ++half) {
        float& logit = logits[i / 2][2 * half + i % 2];
        logit = __fmaf_rn(logit, scale_log2, range.exponent);
      }
    }
    mask_logits(logits, valid, threadIdx.x % 32);
    float decay[2];
#pragma unroll
    for (int half = 0; half < HALVES; ++half)
      decay[half] = softmax[half].update(logits, half, FP8 ? 1 : scale_log2, shrinks);
    refill();  // any earlier, and the softmax's loads and shuffles would queue behind the copies
#pragma unroll
    for (int i = 0; i < SPANS; ++i) spans[i].add(logits, values[i], decay);
  }

  template <int HALF>
  INLINE float4 summary() const {
    return {softmax[HALF].top, quad_sum(softmax[HALF].total), spans[0].unit(), spans[SPANS - 1].unit()};
  }

  template <int HALF>
  INLINE float4 step_sums(int step) const {
    const auto& sums = spans[step / STEPS].sums;
    const float *first = sums[step % STEPS * 2] + 2 * HALF, *second = sums[step % STEPS * 2 + 1] + 2 * HALF;
    return {first[0], first[1], second[0], second[1]};
  }

  template <int HALF>
  INLINE void hand_over(Handover& handover) const {
    handover.summary[threadIdx.x % 32] = summary<HALF>();
#pragma unroll
    for (int step = 0; step < 8; ++step) handover.sums[step][threadIdx.x % 32] = step_sums<HALF>(step);
  }

  template <int HALF>
  INLINE void store(const Work& work, const Handover& handover, float sink) const {
    const int lane = threadIdx.x % 32, head = lane / 4 + 8 * HALF;
    const float4 own = summary<HALF>(), other = handover.summary[lane];
    const float top = fmaxf(own.x, other.x), own_weight = fast_exp2(own.x - top), other_weight = fast_exp2(other.x - top);
    float lse_log2, joined[16][4];
    const float norm = finish_softmax(top, own.y * own_weight + other.y * other_weight, sink, lse_log2);
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      const float a = own_weight * norm * (step < STEPS ? own.z : own.w);
      const float b = other_weight * norm * (step < STEPS ? other.z : other.w);
      const float4 x = step_sums<HALF>(step), y = handover.sums[step][lane];
      joined[2 * step][0] = a * x.x + b * y.x, joined[2 * step][1] = a * x.y + b * y.y;
      joined[2 * step + 1][0] = a * x.z + b * y.z, joined[2 * step + 1][1] = a * x.w + b * y.w;
    }
    const float gain = work.conclude(joined, 0, head, warp_in_team(), 1, lse_log2);
    if (head >= work.heads) return;
    u32* output = (u32*)work.output(head) + 64 * warp_in_team();
#pragma unroll
    for (int step = 0; step < 8; ++step, output += 8) {
      const float a = joined[2 * step][0] * gain, b = joined[2 * step][1] * gain;
      const float c = joined[2 * step + 1][0] * gain, d = joined[2 * step + 1][1] * gain;
      if (spans[step / STEPS].is_e4m3()) ((uint2*)output)[lane % 4] = {work.pack(a, c), work.pack(b, d)};
      else output[lane % 4] = work.pack(a, b), output[lane % 4 + 4] = work.pack(c, d);
    }
  }
};

extern "C" __global__ void __launch_bounds__(TEAMS * TEAM_THREADS, 1) attend(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(128) u8 shared[];
  TeamMemory &memory = ((TeamMemory*)shared)[team()], &others = ((TeamMemory*)shared)[1 - team()];
  const Work work(args);
  SlotQueue::prefetch_first(work);
  const QuerySource source(work);
  follow_previous_kernel();

  Ring ring;
  ring.slots.load(work, 0);
  Slice slice(source);
  const float sink = work.sink(8 * team() + threadIdx.x % 32 / 4);
#pragma unroll
  for (int stage = 0; stage < STAGES; ++stage) ring.fill(work, memory.stages[stage], stage);
#pragma unroll
  for (Span& span : slice.spans) span.convert_query();

#pragma unroll 1
  for (u32 tile = 0; tile < work.tiles; ++tile) {
    Stage& stage = memory.stages[tile % STAGES];
    const auto refill = [&] { ring.fill(work, stage, tile + STAGES); };
    if (!ring.valid[0]) {
      refill();
      continue;
    }
    wait_for_copies<STAGES - 1>();
    team_sync();
    slice.add_tile(memory, stage, ring.valid[0], args.scale_log2, refill);
  }

  // Team h stores half h.
  if (team() == 1) slice.hand_over<0>(memory.handovers[warp_in_team()]);
  else if (HALVES > 1) slice.hand_over<HALVES - 1>(memory.handovers[warp_in_team()]);
  __syncthreads();
  if (team() == 0) slice.store<0>(work, others.handovers[warp_in_team()], sink);
  else if (HALVES > 1) slice.store<HALVES - 1>(work, others.handovers[warp_in_team()], sink);
}
