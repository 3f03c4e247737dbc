// Converts to bf16 the rows of an FP8 cache that some lists of slots name, and gives the lists for those copies.
//
// Rows go by runs of 64 slots. A first launch marks the runs that are named. A second numbers them in order and, if
// they all fit, converts them. The build defines ROW_BYTES, ROPE_OFFSET, HEAD_DIM and MOST_WORDS.
#include "common/mma.cuh"

constexpr int THREADS = 512, RUN = 64, LATENT = 512, SLOTS_AT_ONCE = 8;
static_assert(8 * MOST_WORDS + THREADS / 8 <= SHARED_BYTES, "the launch gives too little shared memory");

struct Arguments {
  const int* slots;
  i64 count;  // of all the lists' entries
  const u8* kv;
  i64 page_stride;
  u32 num_slots, page_size;
  u32* marks;  // a bit for each run. They start as zeros
  u32 words, most_runs;
  uint4* rows;  // null in the first launch
  int* new_slots;
  int* outcome;  // whether the runs fit, and whether they do not
};

struct Shared {
  u32 marks[MOST_WORDS], before[MOST_WORDS];  // the second counts the marks in earlier words
  u32 by_warp[THREADS / 32];
};

template <typename Visit>
INLINE void for_each_slot(const Arguments& args, Visit visit) {
  constexpr int STEP = THREADS * SLOTS_AT_ONCE;
  for (i64 first = (i64)blockIdx.x * STEP + threadIdx.x; first < args.count; first += gridDim.x * STEP) {
    u32 slots[SLOTS_AT_ONCE];
#pragma unroll
    for (int i = 0; i < SLOTS_AT_ONCE; ++i)
      if (first + i * THREADS < args.count) slots[i] = __ldcg(args.slots + first + i * THREADS);
#pragma unroll
    for (int i = 0; i < SLOTS_AT_ONCE; ++i)
      if (first + i * THREADS < args.count)
        visit(first + i * THREADS, slots[i], slots[i] / RUN / 32, 1u << slots[i] / RUN % 32);
  }
}

INLINE void mark_runs(const Arguments& args, Shared& shared) {
  for (u32 word = threadIdx.x; word < args.words; word += THREADS) shared.marks[word] = 0;
  __syncthreads();
  for_each_slot(args, [&](i64, u32 slot, u32 word, u32 bit) {
    if (slot < args.num_slots && !(shared.marks[word] & bit)) atomicOr(shared.marks + word, bit);
  });
  __syncthreads();
  for (u32 word = threadIdx.x; word < args.words; word += THREADS)
    if (shared.marks[word]) atomicOr(args.marks + word, shared.marks[word]);
}

// Gives their number.
INLINE u32 count_runs(const Arguments& args, Shared& shared) {
  u32 total = 0;
  for (u32 first = 0; first < args.words; first += THREADS) {
    const u32 word = first + threadIdx.x, marks = word < args.words ? __ldcg(args.marks + word) : 0;
    const u32 in_warp = warp_prefix_sum(__popc(marks));
    if (threadIdx.x % 32 == 31) shared.by_warp[threadIdx.x / 32] = in_warp;
    __syncthreads();
    for (int warp = 0; warp < THREADS / 32; ++warp) {
      if (warp == threadIdx.x / 32) shared.marks[word] = marks, shared.before[word] = total + in_warp - __popc(marks);
      total += shared.by_warp[warp];
    }
    __syncthreads();
  }
  return total;
}

INLINE u32 find_run(const Arguments& args, const Shared& shared, u32 number) {
  u32 word = 0;
  for (u32 step = MOST_WORDS / 2; step; step /= 2)
    if (word + step < args.words && shared.before[word + step] <= number) word += step;
  u32 marks = shared.marks[word];
  for (u32 earlier = shared.before[word]; earlier < number; ++earlier) marks &= marks - 1;
  return 32 * word + __ffs(marks) - 1;
}

INLINE u32 scaled(u32 f16_pair, float scale) {
  const float2 values = unpack_f16(f16_pair);
  return pack_bf16(values.x * scale, values.y * scale);
}

// Eight adjacent threads take a row.
INLINE void convert_row(const Arguments& args, u32 slot, uint4* target) {
  const int part = threadIdx.x % 8;
  const u8* row = args.kv + slot / args.page_size * args.page_stride + (u64)(slot % args.page_size) * ROW_BYTES;
  uint2 bytes[LATENT / 64];
  float scales[LATENT / 128];
#pragma unroll
  for (int i = 0; i < LATENT / 64; ++i) bytes[i] = __ldcg((const uint2*)row + 8 * i + part);
  *(float4*)scales = __ldcg((const float4*)(row + LATENT));
  if (HEAD_DIM > LATENT) target[LATENT / 8 + part] = __ldcg((const uint4*)(row + ROPE_OFFSET) + part);
#pragma unroll
  for (int i = 0; i < LATENT / 64; ++i) {
    const uint2 low = e4m3_to_f16(bytes[i].x), high = e4m3_to_f16(bytes[i].y);
    const float scale = scales[i / 2];
    target[8 * i + part] = {scaled(low.x, scale), scaled(low.y, scale), scaled(high.x, scale), scaled(high.y, scale)};
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) unpack(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(16) u8 memory[];
  Shared& shared = *(Shared*)memory;
  follow_previous_kernel();
  if (!args.rows) return mark_runs(args, shared);

  const u32 runs = count_runs(args, shared);
  const bool fits = runs <= args.most_runs;
  if (blockIdx.x == 0 && threadIdx.x == 0) args.outcome[0] = fits, args.outcome[1] = !fits;
  if (!fits) return;
  for_each_slot(args, [&](i64 entry, u32 slot, u32 word, u32 bit) {
    const u32 marks = slot < args.num_slots ? shared.marks[word] : 0;
    args.new_slots[entry] = marks & bit ? (shared.before[word] + __popc(marks & bit - 1)) * RUN + slot % RUN : ~0u;
  });
  for (u32 number = blockIdx.x; number < runs; number += gridDim.x) {
    const u32 place = threadIdx.x / 8, slot = find_run(args, shared, number) * RUN + place;
    if (slot < args.num_slots) convert_row(args, slot, args.rows + (number * RUN + place) * (HEAD_DIM / 8));
  }
}
