// Thin wrappers over PTX. NVRTC has no toolkit headers, so nothing here includes one.
#pragma once

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define INLINE __device__ __forceinline__

constexpr u32 ALL_LANES = 0xffffffffu;

INLINE float minus_infinity() { return __uint_as_float(0xff800000u); }

INLINE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// A launch may overlap the end of the kernel before it. Nothing in global memory is used before this, and nothing
// is read through the read-only path, which may not see what that kernel wrote.
INLINE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// The next kernel's blocks may start, as far as their own wait.
INLINE void admit_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

INLINE void follow_previous_kernel() {
  wait_for_previous_kernel();
  admit_next_kernel();
}

INLINE void prefetch(const void* source) { asm volatile("prefetch.global.L2 [%0];" ::"l"(source)); }

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE u32 pack_f16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE float2 unpack_f16(u32 pair) {
  float2 values;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(values.x), "=f"(values.y)
      : "r"(pair));
  return values;
}

// The four lanes of a quad hold one row of a tensor-core fragment.
INLINE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 1));
  return fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

INLINE float quad_sum(float x) {
  x += __shfl_xor_sync(ALL_LANES, x, 1);
  return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

// Copies 16 bytes, or writes zeros and reads nothing.
INLINE void copy_or_zero(u32 target, const void* source, bool copy) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(copy ? 16 : 0)
               : "memory");
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Orders only this block's own shared memory, which spares a fence across the whole GPU.
INLINE void cluster_arrive() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}

INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

INLINE void cluster_sync() {
  cluster_arrive();
  cluster_wait();
}

// As cluster_sync, for a thread that has written to other blocks.
INLINE void cluster_deliver() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// A block's memory must outlive the others' reads of it. Call this once what was read has been used.
INLINE void cluster_leave() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

// These two reach what block `rank` of the cluster keeps where this block keeps `local`.
INLINE void peer_add(u32* local, u32 rank, u32 value) {
  asm volatile("{ .reg .u32 peer; mapa.shared::cluster.u32 peer, %0, %1;"
               "red.relaxed.cluster.shared::cluster.add.u32 [peer], %2; }" ::"r"(shared_address(local)),
               "r"(rank), "r"(value)
               : "memory");
}

template <typename T>
INLINE T peer_load(const T* local, u32 rank) {
  const T* peer;
  asm("mapa.u64 %0, %1, %2;" : "=l"(peer) : "l"(local), "r"(rank));
  return *peer;
}
