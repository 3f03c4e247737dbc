// Products on mma.sync, and conversions from and to e4m3, which SM80 and SM86 lack.
#pragma once
#include "common/ptx.cuh"

#define DEFINE_MMA(name, shape, type)                                     \
  INLINE void name(float (&c)[4], const u32(&a)[4], u32 b0, u32 b1) {     \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type           \
        ".f32 "                                                           \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                  \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));  \
  }
DEFINE_MMA(mma_f16, "m16n8k16", "f16")
DEFINE_MMA(mma_bf16, "m16n8k16", "bf16")

#if SM >= 89

DEFINE_MMA(mma_e4m3, "m16n8k32", "e4m3")

constexpr float E4M3_UNIT = 1;  // what the conversions to fp16 give, times this, is the value

INLINE uint2 e4m3_to_f16(u32 bytes) {
  uint2 pairs;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(bytes));
  return pairs;
}

// From load_transposed, a lane has two columns of two keys. This gives each column's pair of keys.
INLINE uint2 values_to_f16(u32 bytes) { return e4m3_to_f16(__byte_perm(bytes, 0, 0x3120)); }

struct LostNans {
  INLINE void include(u32) {}
  INLINE bool any() const { return false; }
};

INLINE u32 pack_e4m3(float a, float b, float c, float d) {
  u32 bytes;
  asm("{.reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, %2, %1; cvt.rn.satfinite.e4m3x2.f32 b, %4, %3;"
      "mov.b32 %0, {a, b};}"
      : "=r"(bytes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return bytes;
}

#else

// An e4m3's exponent and mantissa, moved into an fp16, are exactly 2^-8 of it, subnormals too.
constexpr float E4M3_UNIT = 256;

template <u32 LOW, u32 HIGH>
INLINE u32 widen_bytes(u32 bytes) {
  u32 extended;  // each byte under eight copies of its sign
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(bytes), "n"(0x8080 + 0x11 * LOW + 0x1100 * HIGH));
  return extended * 128 & 0xbf80bf80;
}

INLINE uint2 e4m3_to_f16(u32 bytes) { return {widen_bytes<0, 1>(bytes), widen_bytes<2, 3>(bytes)}; }
INLINE uint2 values_to_f16(u32 bytes) { return {widen_bytes<0, 2>(bytes), widen_bytes<1, 3>(bytes)}; }

// Those conversions turn NaN into 480, so their callers look for it in the bytes.
struct LostNans {
  u32 carries = 0;

  INLINE void include(u32 bytes) { carries |= (bytes & 0x7f7f7f7f) + 0x01010101; }
  INLINE bool any() const { return carries & 0x80808080; }
};

// Rounds to nearest even and saturates. The results are bytes 1 and 3.
INLINE u32 narrow_pair(float low, float high) {
  const u32 pair = pack_f16(low / E4M3_UNIT, high / E4M3_UNIT);
  u32 size, nans;
  asm("min.f16x2 %0, %1, %2;" : "=r"(size) : "r"(pair & 0x7fff7fff), "r"(0x3f003f00));
  asm("set.nan.u32.f16x2 %0, %1, %1;" : "=r"(nans) : "r"(pair));
  return 2 * (size + 0x003f003f + (size >> 7 & 0x00010001)) | (pair & 0x80008000) | nans;
}

INLINE u32 pack_e4m3(float a, float b, float c, float d) {
  return __byte_perm(narrow_pair(a, b), narrow_pair(c, d), 0x7531);
}

#endif
