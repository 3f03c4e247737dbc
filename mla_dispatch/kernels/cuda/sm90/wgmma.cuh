// Hopper's warpgroup matrix instructions, on panels of 64 16-bit columns with the 128-byte swizzle.
#pragma once
#include "common/ptx.cuh"

constexpr int PANEL_BYTES = 64 * 128;

// Eight adjacent threads copy a row of bf16, or zeros in its place.
template <int COLUMNS>
INLINE void copy_to_panels(u8* panels, int row, const u8* source, bool exists) {
  const int part = threadIdx.x % 8;
  const u32 target = shared_address(panels) + swizzled(row, part);
#pragma unroll
  for (int i = 0; i < COLUMNS / 64; ++i) copy_or_zero(target + i * PANEL_BYTES, source + 128 * i + 16 * part, exists);
}

// Groups of eight rows are 1,024 bytes apart, and further columns are in the next panel. Add bytes / 16 to move it.
INLINE u64 descriptor_at(u32 address) {
  return (u64)(address >> 4 & 0x3fff) | (u64)PANEL_BYTES / 16 << 16 | 64ull << 32 | 1ull << 62;
}

INLINE u64 panel_descriptor(const void* panel) { return descriptor_at(shared_address(panel)); }

#define FRAGMENT(d, i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define FRAGMENTS(d)                                                                                              \
  FRAGMENT(d, 0), FRAGMENT(d, 1), FRAGMENT(d, 2), FRAGMENT(d, 3), FRAGMENT(d, 4), FRAGMENT(d, 5), FRAGMENT(d, 6), \
      FRAGMENT(d, 7)
#define FIRST_32                                                           \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FIRST_64                                                                     \
  FIRST_32                                                                           \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// d += a @ b^T
INLINE void wgmma_rows(float (&d)[8][4], u64 a, u64 b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" FIRST_32 "}, %32, %33, 1, 1, 1, 0, 0;"
               : FRAGMENTS(d)
               : "l"(a), "l"(b)
               : "memory");
}

// d += a @ b^T, with `a` in registers and a panel of 32 rows
#define DEFINE_WGMMA_SLIM(name, type)                                                       \
  INLINE void name(float (&d)[4][4], const u32(&a)[4], u64 b) {                             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32." type "." type                \
                 " "                                                                        \
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, " \
                 "{%16, %17, %18, %19}, %20, 1, 1, 1, 0;"                                   \
                 : FRAGMENT(d, 0), FRAGMENT(d, 1), FRAGMENT(d, 2), FRAGMENT(d, 3)           \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)                       \
                 : "memory");                                                               \
  }
DEFINE_WGMMA_SLIM(wgmma_slim_f16, "f16")
DEFINE_WGMMA_SLIM(wgmma_slim_bf16, "bf16")

// Stores four 8 x 8 blocks, each transposed. Lanes 8i to 8i + 7 give the addresses of block i's rows.
INLINE void store_transposed(void* target, const u32 (&blocks)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(target)),
               "r"(blocks[0]), "r"(blocks[1]), "r"(blocks[2]), "r"(blocks[3])
               : "memory");
}

// Stores a warp's 16 x 16 A fragment. Lane l gives the address of row l % 16, chunk l / 16.
INLINE void store_fragments(void* target, const u32 (&a)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(target)),
               "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
               : "memory");
}

// Keeps the compiler from moving uses of the accumulators across the fence or the wait.
template <int TILES>
INLINE void pin(float (&d)[TILES][4]) {
#pragma unroll
  for (int i = 0; i < TILES; ++i) asm volatile("" : FRAGMENT(d, i)::"memory");
}

template <int COUNT, int TILES>
INLINE void pin(float (&d)[COUNT][TILES][4]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) pin(d[i]);
}

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Closes a batch, and waits until at most PENDING are running.
template <int PENDING>
INLINE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

template <typename Accumulators>
INLINE void wgmma_begin(Accumulators& d) {
  pin(d);
  wgmma_fence();
}

template <typename Accumulators>
INLINE void wgmma_finish(Accumulators& d) {
  wgmma_commit<0>();
  pin(d);
}

template <int REGISTERS>
INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

INLINE void barrier_wait(int barrier, int warpgroups) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(128 * warpgroups) : "memory");
}

// A barrier that tells whether any of its threads says yes.
INLINE bool barrier_any(int barrier, bool yes, int warpgroups = 1) {
  int any;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; bar.red.or.pred p, %1, %3, p; selp.b32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"(barrier), "r"((int)yes), "r"(128 * warpgroups)
               : "memory");
  return any;
}

INLINE void barrier_arrive(int barrier, int warpgroups) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(128 * warpgroups) : "memory");
}
