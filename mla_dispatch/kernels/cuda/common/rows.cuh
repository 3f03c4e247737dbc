// For the kernels that keep rows in the cache's own format in shared memory, and convert them in registers.
//
// e4m3 converts exactly to fp16, and scales are applied in fp32, so any scale is read right. The query and the
// probabilities are brought into fp16's range by powers of two.
#pragma once
#include "common/attention.cuh"
#include "common/mma.cuh"

constexpr int CHUNKS = USED_BYTES / 16;
constexpr int PITCH = 16 * (CHUNKS | 1);  // an odd number of chunks keeps ldmatrix free of bank conflicts
constexpr float WEIGHT_GAIN = 32768 >> (int)RunningSoftmax::SLACK;

// bf16 values down to 2^-28 of a head's largest convert to fp16 exactly.
struct QueryRange : F16Range {
  INLINE void include(u32 pair) { F16Range::include(low_bf16(pair), high_bf16(pair)); }
  INLINE u32 to_f16(u32 pair) const { return pack_f16(low_bf16(pair) * gain(), high_bf16(pair) * gain()); }
};

// A power of two above a key's FP8 scales. With its exponent added to the key's logits, a head's running maximum
// follows weight times scale, which then fits fp16 however far one key's scale is from another's.
struct KeyRange {
  int exponent;

  INLINE KeyRange(float largest_scale)
      : exponent(min(max((int)(__float_as_uint(largest_scale) >> 23) - 126, -60), 120)) {}

  // Takes the exponent out of a weight again.
  INLINE float shrink() const { return power_of_two(127 - exponent); }
};
