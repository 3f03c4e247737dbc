// Thin wrappers over PTX. NVRTC has no toolkit headers, so nothing here includes one.
// The build defines SM, the architecture whose instructions may be used. It can be older than the one compiled for.
#pragma once

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define INLINE __device__ __forceinline__

constexpr u32 ALL_LANES = 0xffffffffu;
constexpr bool OVERLAPS = SM >= 90;  // whether a launch may start before the one before it has ended

INLINE float minus_infinity() { return __uint_as_float(0xff800000u); }
INLINE float not_a_number() { return __uint_as_float(0x7fffffffu); }

INLINE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// A launch may overlap the end of the kernel before it. Before this, nothing in global memory is written, and what
// is read is only a guess. Nothing is read through the read-only path, which may not see what that kernel wrote.
INLINE void wait_for_previous_kernel() {
  if constexpr (OVERLAPS) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// The next kernel's blocks may start, as far as their own wait.
INLINE void admit_next_kernel() {
  if constexpr (OVERLAPS) asm volatile("griddepcontrol.launch_dependents;");
}

INLINE void follow_previous_kernel() {
  wait_for_previous_kernel();
  admit_next_kernel();
}

INLINE void prefetch(const void* source) { asm volatile("prefetch.global.L2 [%0];" ::"l"(source)); }

// The address and the size must be multiples of 16.
INLINE void prefetch_span(const void* source, u32 bytes) {
#if SM >= 90
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
#else
  for (u32 at = 0; at < bytes; at += 128) prefetch((const u8*)source + at);
#endif
}

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float power_of_two(int biased_exponent) { return __uint_as_float(biased_exponent << 23); }

INLINE float low_bf16(u32 pair) { return __uint_as_float(pair << 16); }
INLINE float high_bf16(u32 pair) { return __uint_as_float(pair & 0xffff0000u); }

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

INLINE u32 warp_prefix_sum(u32 value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    asm volatile("{ .reg .pred p; .reg .b32 other; shfl.sync.up.b32 other|p, %0, %1, 0, -1; @p add.u32 %0, %0, other; }"
                 : "+r"(value)
                 : "r"(distance));
  return value;
}

// Where a row's 16-byte chunk lies among rows of 128 bytes, so that ldmatrix meets no bank conflicts.
INLINE u32 swizzled(int row, int chunk) { return 128 * row + 16 * (chunk ^ row % 8); }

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

// Makes this thread's shared-memory writes visible to wgmma and to the copy engine.
INLINE void publish_to_async() {
  if constexpr (SM >= 90) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Copies 16 bytes, or writes zeros and reads nothing.
INLINE void copy_or_zero(u32 target, const void* source, bool copy) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(copy ? 16 : 0)
               : "memory");
}

INLINE void copy_8_or_zero(u32 target, const void* source, bool copy) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(target), "l"(source), "r"(copy ? 8 : 0) : "memory");
}

INLINE void store_if(bool wanted, void* target, u32 value) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2;}" ::"r"((int)wanted), "l"(target),
               "r"(value));
}

// For a counter in global memory that other blocks raise. What they wrote before is then visible.
INLINE void wait_until_at_least(const u32* counter, u32 value) {
  for (u32 now = 0; now < value;)
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(now) : "l"(counter) : "memory");
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

#if SM >= 90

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

INLINE u32 cluster_number() {
  u32 number;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(number));
  return number;
}

INLINE u32 cluster_rank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Where block `rank` of the cluster keeps what this block keeps at `local`. That block must not have ended.
template <typename T>
INLINE T* of_peer(T* local, u32 rank) {
  T* peer;
  asm("mapa.u64 %0, %1, %2;" : "=l"(peer) : "l"(local), "r"(rank));
  return peer;
}

#else

// Without clusters a block is the only one of its own.
INLINE void cluster_arrive() {}
INLINE void cluster_wait() { __syncthreads(); }
INLINE void cluster_sync() { __syncthreads(); }
INLINE void cluster_deliver() { __syncthreads(); }

template <typename T>
INLINE T* of_peer(T* local, u32) {
  return local;
}

#endif
