// The barrier of a ring of tiles, and the copies of whole rows that it counts.
#pragma once
#include "common/rows.cuh"

// In shared memory. Each phase ends when its arrivals, and the bytes that they announced, are in.
// The portable and the SM90 kernels each add their own way to arrive.
struct Phases {
  u64 state;

  INLINE void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  // Makes the phase wait for the copies that this thread has started, too.
  INLINE void include_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  INLINE void await(u32 parity) {
    if constexpr (SM >= 90)
      asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }" ::"r"(
                       shared_address(this)),
                   "r"(parity)
                   : "memory");
    else
      asm volatile("{ .reg .pred p; again: mbarrier.test_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }" ::"r"(
                       shared_address(this)),
                   "r"(parity)
                   : "memory");
  }
};

__device__ const uint4 zero_row[CHUNKS] = {};

INLINE const u8* row_or_zeros(const Pool& pool, int slot) {
  return pool.holds(slot) ? pool.row(slot) : (const u8*)zero_row;
}

// Has the copy engine bring a row, from SM90 on.
INLINE void copy_row(u32 target, const void* row, Phases& filled) {
  asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(target),
               "l"(row), "n"(USED_BYTES), "r"(shared_address(&filled))
               : "memory");
}
