// The PTX that only the top-k uses.
#pragma once
#include "common/ptx.cuh"

// Copies the first `bytes` of 16, and writes zeros for the rest.
INLINE void copy_part(u32 target, const void* source, u32 bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes) : "memory");
}

INLINE void copy_word(u32 target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(source) : "memory");
}

INLINE void count_in_shared(u32 address) { asm volatile("red.shared.add.u32 [%0], 1;" ::"r"(address) : "memory"); }

// Lane 0 adds for its warp, and gets the old value. threadIdx.y is 0: it keeps ptxas from adding up the lanes again.
INLINE u32 add_once(u32* counter, u32 value) {
  u32 old = 0;
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %1, 0; @p atom.shared.add.u32 %0, [%2], %3; }"
               : "+r"(old)
               : "r"(threadIdx.x % 32), "r"(shared_address(counter + threadIdx.y)), "r"(value)
               : "memory");
  return old;
}

INLINE u32 take_number(u32* counter) { return atomicAdd(counter + threadIdx.y, 1); }

// In global memory. Publishes what the block wrote before its last barrier, and sees what earlier adders published.
INLINE u32 add_in_order(u32* counter, u32 value) {
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %0;" : "+r"(value) : "l"(counter) : "memory");
  return value;
}

// Keeps an address in shared memory in a register. Else it is made again from a special register at every use.
template <typename T>
INLINE T* kept_shared(T* pointer) {
  return (T*)__cvta_shared_to_generic(__shfl_sync(ALL_LANES, shared_address(pointer), 0) + threadIdx.y);
}

INLINE void append_if(u32 wanted, u32& target, u32 value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p st.shared.u32 [%0], %2; @p add.u32 %0, %0, 4; }"
               : "+r"(target)
               : "r"(wanted), "r"(value)
               : "memory");
}

// Adds an entry to two arrays in shared memory that are APART bytes from each other.
template <int APART>
INLINE void append_if(u32 wanted, u32& target, float first, u32 second) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p st.shared.f32 [%0], %2; @p st.shared.u32 [%0 + %4], %3;"
               "@p add.u32 %0, %0, 4; }"
               : "+r"(target)
               : "r"(wanted), "f"(first), "r"(second), "n"(APART)
               : "memory");
}

// For a word in shared memory that another thread, perhaps of another block, writes once.
INLINE void wait_until_changed(const volatile int* word, int value) {
  while (*word == value) {}
}

// A barrier for the block's first COUNTED threads.
template <int COUNTED>
INLINE void sync_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(COUNTED) : "memory");
}

INLINE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float fast_sqrt(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
