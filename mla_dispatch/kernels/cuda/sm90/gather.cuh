// What attend_slim.cu and attend_wide.cu share to bring slots, rows and queries in. A warpgroup does each together.
// The build also defines STAGES.
#pragma once
#include "common/mbarrier.cuh"
#include "sm90/wgmma.cuh"

constexpr int KEYS = 64, WARPS = 4;

INLINE int warp_in_group() { return threadIdx.x / 32 % WARPS; }

// True in one lane of a warp whose lanes all call it.
INLINE bool is_elected() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

struct Mbarrier : Phases {
  // One arrival for the whole warp, which is about to copy this many rows.
  INLINE void arrive(int rows = 0) {
    __syncwarp();
    if (is_elected())
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                   "r"(rows * USED_BYTES)
                   : "memory");
  }

  // As `arrive`, for a warp whose threads have started copies of their own. The phase also waits for those.
  INLINE void arrive_with_copies(int rows = 0) {
    include_copies();
    arrive(rows);
  }

  INLINE bool has_passed(u32 parity) {
    int passed;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                 : "=r"(passed)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return passed;
  }
};

// A place in a ring of STAGES tiles.
struct RingCursor {
  int stage = 0;
  u32 parity = 0;

  INLINE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

// For code that seldom runs. The compiler would otherwise work its addresses out once, and spill them.
INLINE int thread_in_group_anew() {
  u32 thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread % 128;
}

template <bool IS_PART>
INLINE u32 pack_output(float low, float high) {
  return IS_PART ? pack_f16(low, high) : pack_bf16(low, high);
}

// The address is worked out either way, which spares a branch around each store.
template <typename T>
INLINE void store_if(bool wanted, T* target, T value) {
  if (wanted) *target = value;
}

INLINE void copy_footer(const Pool& pool, u8* target, int slot) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(target)), "l"(pool.footer(slot)),
               "n"(FOOTER_BYTES), "r"(pool.holds(slot) ? FOOTER_BYTES : 0)
               : "memory");
}

// Ends a share at its last key, as a list may be far wider than what it holds. A full list costs only the barrier.
template <int WARPGROUPS>
struct Trimmer {
  static constexpr int PERIOD = 4;  // in tiles

  int used_by_warp[WARPGROUPS * WARPS];

  // All loaders call this before `tile`, which is kept. They agree on the end even if the slots change under them.
  // Gives whether it looked, which once in a share is enough.
  template <typename Work>
  INLINE bool trim(Work& work, int tile, bool has_keys, int barrier) {
    if (tile % PERIOD < PERIOD - 1 || tile + PERIOD >= work.tiles) return false;
    if (__any_sync(ALL_LANES, barrier_any(barrier, has_keys, WARPGROUPS))) return false;
    const int thread = threadIdx.x % (128 * WARPGROUPS);
    int used = tile + 1;
#pragma unroll 1
    for (int first = tile + 1; first < work.tiles; first += 16 * WARPGROUPS) {
      int slots[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) slots[i] = work.slot(first + thread / KEYS + 2 * WARPGROUPS * i, thread % KEYS);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int later = first + thread / KEYS + 2 * WARPGROUPS * i;
        if (later < work.tiles && work.pool(later).holds(slots[i])) used = later + 1;
      }
    }
    used_by_warp[thread / 32] = __reduce_max_sync(ALL_LANES, used);
    barrier_wait(barrier, WARPGROUPS);
    work.tiles = __reduce_max_sync(ALL_LANES, used_by_warp[thread % (WARPGROUPS * WARPS)]);
    return true;
  }
};

// A layer that reuses another's selection finds the slots gone from L2. Bringing them back needs no wait.
template <typename Work>
INLINE void prefetch_slots(const Work& work) {
  const int thread = threadIdx.x % 128;
  const int* address;
  if (work.find_slot(thread / 2, thread % 2 * 32, address) && thread < 8) prefetch(address);
}

template <typename Work>
INLINE void prefetch_query(const Work& work) {
  const int at = threadIdx.x % 8 * 128;
#pragma unroll 1
  for (int head = threadIdx.x % 128 / 8; head < work.heads; head += 16) {
    if (at < 2 * (HEAD_DIM - 64)) prefetch(work.query(head) + at);
    if (at == 0) prefetch(work.query_tail(head));
  }
}

// Eight adjacent threads copy a head, or zeros for one that the share lacks.
template <typename Work>
INLINE void copy_query(u8* panels, const Work& work, int head) {
  const bool exists = head < work.heads;
  copy_to_panels<HEAD_DIM - 64>(panels, head, work.query(exists ? head : 0), exists);
  copy_to_panels<64>(panels + (HEAD_DIM / 64 - 1) * PANEL_BYTES, head, work.query_tail(exists ? head : 0), exists);
}
