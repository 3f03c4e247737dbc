// The lightning indexer on wgmma, which reads the query where it lies in shared memory.
#pragma once
#include "common/scores_query.cuh"
#include "sm90/wgmma.cuh"

template <int OCTETS>
INLINE void start_products(float (&d)[OCTETS][4], const u32 (&keys)[4][4], u64 query) {
  wgmma_begin(d);
#pragma unroll
  for (int k = 0; k < 4; ++k) {
#define OPERANDS "r"(keys[k][0]), "r"(keys[k][1]), "r"(keys[k][2]), "r"(keys[k][3]), "l"(query + 2 * k), "r"(k)
    if constexpr (OCTETS == 2)
      asm volatile(
          "{.reg .pred add; setp.ne.b32 add, %13, 0; wgmma.mma_async.sync.aligned.m64n16k32.f32.e4m3.e4m3 "
          "{%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9, %10, %11}, %12, add, 1, 1;}"
          : FRAGMENT(d, 0), FRAGMENT(d, 1)
          : OPERANDS
          : "memory");
    else if constexpr (OCTETS == 4)
      asm volatile(
          "{.reg .pred add; setp.ne.b32 add, %21, 0; wgmma.mma_async.sync.aligned.m64n32k32.f32.e4m3.e4m3 "
          "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19}, %20, add, 1, 1;}"
          : FRAGMENT(d, 0), FRAGMENT(d, 1), FRAGMENT(d, 2), FRAGMENT(d, 3)
          : OPERANDS
          : "memory");
    else
      asm volatile(
          "{.reg .pred add; setp.ne.b32 add, %37, 0; wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 "
          "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, "
          "%21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, add, 1, 1;}"
          : FRAGMENTS(d)
          : OPERANDS
          : "memory");
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

struct Multiplier {
  static constexpr float UNIT = 1;
  static constexpr bool LEAVES_GAPS = false;

  // The query starts the block's shared memory, after the system's own 1 KiB. Given a descriptor that is not a
  // constant, ptxas spends up to six instructions on it for every wgmma.
  static constexpr u32 QUERY_ADDRESS = 1024;

  INLINE Multiplier(const SharedQuery& shared) {
    if (shared_address(shared.codes) % (1 << 18) != QUERY_ADDRESS) __trap();
  }

  INLINE u64 query(int member) const { return descriptor_at(QUERY_ADDRESS) + member * QUERY_CHUNKS; }

  INLINE void start(Products& d, const u32 (&keys)[4][4], int member) const { start_products(d, keys, query(member)); }

  INLINE void await(Products& d) const {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin(d);
  }
};

#include "common/scores.cuh"
#if WEAVES
#include "sm90/scores_woven.cuh"
#endif
