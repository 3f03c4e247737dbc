// For the kernels that keep rows in the cache's own format in shared memory, and convert them in registers.
//
// e4m3 converts exactly to fp16, and scales are applied in fp32, so any scale is read right. The query and the
// probabilities are brought into fp16's range by powers of two.
#pragma once
#include "attention.cuh"

constexpr int CHUNKS = USED_BYTES / 16;
constexpr int PITCH = 16 * (CHUNKS | 1);  // an odd number of chunks keeps ldmatrix free of bank conflicts
constexpr float WEIGHT_GAIN = 32768 >> (int)RunningSoftmax::SLACK;

__device__ const uint4 zero_row[CHUNKS] = {};

// Tells when the copy engine has filled each stage of a pipeline. Stages are filled and awaited in turn.
template <int COUNT>
struct Arrivals {
  u64 barriers[COUNT];

  INLINE void initialize() {
    if (threadIdx.x < COUNT)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.proxy.async.shared::cta;" ::"r"(address(threadIdx.x))
                   : "memory");
    __syncthreads();
  }

  INLINE void expect(int stage, int rows) {
    if (threadIdx.x == 0)
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address(stage)),
                   "r"(rows * USED_BYTES)
                   : "memory");
  }

  // Four warps start the copy of 32 rows. Row k's slot is in lane k of each, and one outside the cache gives zeros.
  INLINE void gather(int stage, const Arguments& args, u8* tile, int slot) {
    const int lane = threadIdx.x % 32;
    if (lane / 8 == threadIdx.x / 32) {
      const void* row = args.holds(slot) ? (const void*)args.row(slot) : zero_row;
      asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                       shared_address(tile) + lane * PITCH),
                   "l"(row), "n"(USED_BYTES), "r"(address(stage))
                   : "memory");
    }
    __syncwarp();
  }

  INLINE void await(int stage, int tile) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 "@!done bra again; }" ::"r"(address(stage)),
                 "r"(tile / COUNT % 2)
                 : "memory");
  }

  INLINE u32 address(int stage) const { return shared_address(barriers + stage); }
};

// Register i is the 8 x 16-byte block whose rows lanes 8i to 8i + 7 point at.
INLINE void load_fragments(u32 (&r)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address)
               : "memory");
}

INLINE void load_transposed(u32 (&r)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address)
               : "memory");
}

INLINE uint2 e4m3_to_f16(u32 bytes) {
  uint2 pairs;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(bytes));
  return pairs;
}

// From load_transposed, a lane has two columns of two keys. This gives each column's pair of keys.
INLINE uint2 values_to_f16(u32 bytes) { return e4m3_to_f16(__byte_perm(bytes, 0, 0x3120)); }

INLINE float low_bf16(u32 pair) { return __uint_as_float(pair << 16); }
INLINE float high_bf16(u32 pair) { return __uint_as_float(pair & 0xffff0000u); }

// bf16 values down to 2^-28 of a head's largest convert to fp16 exactly.
struct QueryRange : F16Range {
  INLINE void include(u32 pair) { F16Range::include(low_bf16(pair), high_bf16(pair)); }
  INLINE u32 to_f16(u32 pair) const { return pack(low_bf16(pair), high_bf16(pair)); }
};

// A power of two above every FP8 scale so far. Outputs are accumulated in this unit.
struct ScaleRange {
  int exponent = 27;

  // Takes the bits of a scale's magnitude. Returns the factor for what was accumulated before.
  INLINE float include(u32 largest) {
    const int before = exponent;
    exponent = max(before, min((int)(largest >> 23) + 1, 253));
    return power_of_two(max(127 + before - exponent, 0));
  }

  INLINE float gain() const { return WEIGHT_GAIN * power_of_two(254 - exponent); }
  INLINE float unit() const { return power_of_two(exponent) / WEIGHT_GAIN; }
};
