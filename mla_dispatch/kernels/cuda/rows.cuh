// For the kernels that keep rows in the cache's own format in shared memory, and convert them in registers.
//
// e4m3 converts exactly to fp16, and scales are applied in fp32, so any scale is read right. The query and the
// probabilities are brought into fp16's range by powers of two.
#pragma once
#include "attention.cuh"

constexpr int CHUNKS = USED_BYTES / 16;
constexpr int PITCH = 16 * (CHUNKS | 1);  // an odd number of chunks keeps ldmatrix free of bank conflicts
constexpr float WEIGHT_GAIN = 32768 >> (int)RunningSoftmax::SLACK;

// Four warps start the copy of 32 rows. Row k's slot is in lane k of each, and a slot outside the cache gives zeros.
INLINE void gather_rows(const Arguments& args, u8* tile, int slot) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll
  for (int pass = 0; pass < 2; ++pass) {
    const int key = 8 * warp + 4 * pass + lane / 8;
    const int row_slot = __shfl_sync(ALL_LANES, slot, key);
    const u8* row = args.row(row_slot);
    // Eight lanes take one 128-byte line at a time, wherever in a line the row starts.
    const int first = lane % 8 - (int)((u64)row / 16 % 8);
    const u32 target = shared_address(tile) + key * PITCH + 16 * first;
    const u8* source = row + 16 * first;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS + 7; chunk += 8)
      if ((chunk > 0 || first >= 0) && (chunk + 8 <= CHUNKS || first + chunk < CHUNKS))
        copy_or_zero(target + 16 * chunk, source + 16 * chunk, args.holds(row_slot));
  }
}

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
INLINE float power_of_two(int biased_exponent) { return __uint_as_float(biased_exponent << 23); }

// Moves a head's largest value to 2^14. bf16 values down to 2^-28 of it then convert exactly.
struct QueryRange {
  float largest = 0;

  INLINE void include(u32 pair) { largest = fmaxf(largest, fmaxf(fabsf(low_bf16(pair)), fabsf(high_bf16(pair)))); }
  INLINE int exponent() const { return max((int)(__float_as_uint(largest) >> 23) - 14, 1); }
  INLINE float unscale() const { return power_of_two(exponent()); }

  INLINE u32 to_f16(u32 pair) const {
    const float gain = power_of_two(254 - exponent());
    return pack_f16(low_bf16(pair) * gain, high_bf16(pair) * gain);
  }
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
