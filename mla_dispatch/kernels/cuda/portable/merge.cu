// Adds up the parts of split rows, in a fixed order, so that results repeat.
//
// A thread takes eight columns of up to eight parts, all read at once. `lanes` adjacent threads share the parts.
#include "common/parts.cuh"

constexpr int CHUNKS = VALUE_DIM / 8;

struct Arguments {
  const uint4* parts;
  const float2* summaries;
  uint4* out;
  float* lse;         // may be null
  const float* sink;  // may be null
  int rows, heads, splits;
  int lanes;  // a power of two
};

template <int PARTS_EACH>
INLINE void merge_columns(const Arguments& args, u32 row, u32 chunk, u32 lane, float sink) {
  uint4 parts[PARTS_EACH];
  Summary summaries[PARTS_EACH];
#pragma unroll
  for (int i = 0; i < PARTS_EACH; ++i) {
    const u32 split = i * args.lanes + lane, part = row * args.splits + split;
    float2 summary = {minus_infinity(), 0};
    parts[i] = {};
    if (split < args.splits) {
      parts[i] = __ldcg(args.parts + part * CHUNKS + chunk);
      summary = __ldcg(args.summaries + part * QUARTERS + chunk / (CHUNKS / QUARTERS));
    }
    summaries[i] = {summary.x, summary.y};
  }

  float top = NO_LOGIT, total = 0, sums[8] = {};
#pragma unroll
  for (int i = 0; i < PARTS_EACH; ++i) top = fmaxf(top, summaries[i].lse_log2);
#pragma unroll 1
  for (int distance = 1; distance < args.lanes; distance *= 2)
    top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, distance));
#pragma unroll
  for (int i = 0; i < PARTS_EACH; ++i) {
    const float weight = fast_exp2(summaries[i].lse_log2 - top), gain = weight * summaries[i].unit;
    const u32 pairs[4] = {parts[i].x, parts[i].y, parts[i].z, parts[i].w};
    total += weight;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float2 values = unpack_f16(pairs[j]);
      sums[2 * j] += gain * values.x, sums[2 * j + 1] += gain * values.y;
    }
  }
#pragma unroll 1
  for (int distance = 1; distance < args.lanes; distance *= 2) {
    total += __shfl_xor_sync(ALL_LANES, total, distance);
#pragma unroll
    for (int j = 0; j < 8; ++j) sums[j] += __shfl_xor_sync(ALL_LANES, sums[j], distance);
  }

  if (lane) return;
  float lse_log2;
  const float norm = finish_softmax(top, total, sink, lse_log2);
  const auto pair = [&](int j) { return pack_bf16(sums[2 * j] * norm, sums[2 * j + 1] * norm); };
  args.out[row * CHUNKS + chunk] = {pair(0), pair(1), pair(2), pair(3)};
  if (args.lse && chunk == 0) args.lse[row] = lse_log2 * LN_2;
}

extern "C" __global__ void __launch_bounds__(256) merge(const __grid_constant__ Arguments args) {
  const u32 thread = blockIdx.x * blockDim.x + threadIdx.x, place = thread >> (__ffs(args.lanes) - 1);
  const u32 row = place / CHUNKS, chunk = place % CHUNKS, lane = thread & (args.lanes - 1);
  admit_next_kernel();  // the attention kernel has already waited for all that came before it
  const float sink = args.sink ? __ldcg(args.sink + row % args.heads) : minus_infinity();
  wait_for_previous_kernel();
  if (row >= args.rows) return;
  if (args.splits <= 2 * args.lanes) merge_columns<2>(args, row, chunk, lane, sink);
  else if (args.splits <= 4 * args.lanes) merge_columns<4>(args, row, chunk, lane, sink);
  else merge_columns<8>(args, row, chunk, lane, sink);
}
