// The forms of wgmma that only attend_wide.cu and attend_wide_fp8.cu take.
#pragma once
#include "sm90/wgmma.cuh"

// d += a @ b^T, with `a` in registers
INLINE void wgmma_rows(float (&d)[8][4], const u32 (&a)[4], u64 b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" FIRST_32
               "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
               : FRAGMENTS(d)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
               : "memory");
}

#define ALL_128                                                                                  \
  FIRST_64                                                                                       \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"             \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"             \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define WGMMA_SIDE "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {" ALL_128 "}, "
#define SIDE_FRAGMENTS(d) FRAGMENTS(d), FRAGMENTS((d + 8)), FRAGMENTS((d + 16)), FRAGMENTS((d + 24))

// d += a @ b, over four panels of `b`
INLINE void wgmma_side(float (&d)[32][4], u64 a, u64 b) {
  asm volatile(WGMMA_SIDE "%128, %129, 1, 1, 1, 0, 1;" : SIDE_FRAGMENTS(d) : "l"(a), "l"(b) : "memory");
}

// The same, with `a` in registers
INLINE void wgmma_side(float (&d)[32][4], const u32 (&a)[4], u64 b) {
  asm volatile(WGMMA_SIDE "{%128, %129, %130, %131}, %132, 1, 1, 1, 1;"
               : SIDE_FRAGMENTS(d)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
               : "memory");
}

// Keeps the compiler from moving the making of an operand past the fence.
INLINE void pin_operand(u32 (&a)[4]) { asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])); }

template <typename Accumulators>
INLINE void wgmma_drain(Accumulators& d) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(d);
}

// Costs one instruction, which does nothing, and ptxas moves no arithmetic across it.
INLINE void keep_order() { asm volatile("pmevent 1;"); }
