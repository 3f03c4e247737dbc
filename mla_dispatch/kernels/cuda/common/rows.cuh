// For the kernels that keep rows in the cache's own format in shared memory, and convert them in registers.
//
// e4m3 converts exactly to fp16, and scales are applied in fp32, so any scale is read right. The query and the
// probabilities are brought into fp16's range by powers of two. The build also defines STAGES.
#pragma once
#include "common/attention.cuh"
#include "common/mma.cuh"

constexpr int CHUNKS = USED_BYTES / 16;
constexpr int PITCH = 16 * (CHUNKS | 1);  // an odd number of chunks keeps ldmatrix free of bank conflicts
constexpr float WEIGHT_GAIN = 32768 >> (int)RunningSoftmax::SLACK;

__device__ const uint4 zero_row[CHUNKS] = {};

// A barrier in shared memory. Each phase ends when its arrivals, and the bytes that they announced, are in.
struct Mbarrier {
  u64 state;

  INLINE void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  // One arrival for the whole warp, which is about to copy this many rows.
  INLINE void arrive(int rows = 0) {
    __syncwarp();
    if (threadIdx.x % 32 == 0)
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                   "r"(rows * USED_BYTES)
                   : "memory");
  }

  // As `arrive`, for a warp whose threads have started copies of their own. The phase also waits for those.
  INLINE void arrive_with_copies(int rows = 0) {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
    arrive(rows);
  }

  INLINE void await(u32 parity) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 "@!done bra again; }" ::"r"(shared_address(this)),
                 "r"(parity)
                 : "memory");
  }
};

// A place in a ring of STAGES tiles.
struct RingCursor {
  int stage = 0;
  u32 parity = 0;

  INLINE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

// Has the copy engine bring a row. A slot outside the cache gives zeros.
INLINE void copy_row(const Pool& pool, u8* target, int slot, Mbarrier& filled) {
  const void* row = pool.holds(slot) ? (const void*)pool.row(slot) : zero_row;
  asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(target)),
               "l"(row), "n"(USED_BYTES), "r"(shared_address(&filled))
               : "memory");
}

// bf16 values down to 2^-28 of a head's largest convert to fp16 exactly.
struct QueryRange : F16Range {
  INLINE void include(u32 pair) { F16Range::include(low_bf16(pair), high_bf16(pair)); }
  INLINE u32 to_f16(u32 pair) const { return pack_f16(low_bf16(pair) * gain(), high_bf16(pair) * gain()); }
};

// A power of two above a key's FP8 scales. With its exponent added to the key's logits, a head's running maximum
// follows weight times scale, which then fits fp16 however far one key's scale is from another's.
struct KeyRange {
  int exponent;

  INLINE KeyRange(float largest_scale) : exponent(min(max((int)(__float_as_uint(largest_scale) >> 23) - 126, -60), 120)) {}

  // Takes the exponent out of a weight again.
  INLINE float shrink() const { return power_of_two(127 - exponent); }
};

// A power of two above every FP8 scale so far. Outputs are accumulated in this unit.
struct ScaleRange {
  int exponent = V4 ? 87 : 27;  // V4's RoPE columns have no scale, and must not overflow in this unit

  // This and `include` take the bits of a scale's magnitude.
  INLINE bool is_passed_by(u32 scale) const { return (int)(scale >> 23) >= exponent; }

  // Returns the factor for what was accumulated before.
  INLINE float include(u32 largest) {
    const int before = exponent;
    exponent = max(before, min((int)(largest >> 23) + 1, 253));
    return power_of_two(max(127 + before - exponent, 0));
  }

  INLINE float gain() const { return WEIGHT_GAIN * power_of_two(254 - exponent); }
  INLINE float unit() const { return power_of_two(exponent) / WEIGHT_GAIN; }
};
