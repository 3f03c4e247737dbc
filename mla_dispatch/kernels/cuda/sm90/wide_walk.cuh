// What attend_wide.cu and attend_wide_fp8.cu share to bring queries and rows in.
#pragma once
#include "sm90/gather.cuh"

constexpr int HEADS = 64, PANELS = HEAD_DIM / 64;
constexpr int QUERY_BATCH = 4;  // in panels

using Work = Share<HEADS, KEYS>;

INLINE bool is_wanted(const Arguments& args) { return V4 || !args.gate || __any_sync(ALL_LANES, __ldcg(args.gate)); }

// As copy_or_zero, in a form that needs no arithmetic on the address.
INLINE void copy_chunk(u32 target, const u8* source, bool copy) {
  asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(target),
               "l"(source), "r"((int)copy)
               : "memory");
}

// A warp starts to copy 16 heads, or zeros for those that the share lacks. There are three batches of copies.
INLINE void fetch_query(const Work& work, u8* panels) {
  const int thread = thread_in_group_anew(), first_head = thread / 32 * 16 + thread % 32 / 8;
  const u8* sources[4];
#pragma unroll
  for (int panel = 0; panel < 3 * QUERY_BATCH; ++panel) {
#pragma unroll
    for (int i = 0; i < 4 && panel < PANELS; ++i) {
      const int head = first_head + 4 * i, read = min(head, work.heads - 1), place = panel % (PANELS - 1);
      if (place == 0) {
        sources[i] = (panel ? work.query_tail(read) : work.query(read)) + thread % 8 * 16;
        asm volatile("" : "+l"(sources[i]));  // or the compiler works out an address for each panel
      }
      copy_chunk(shared_address(panels) + swizzled(head, thread % 8) + panel * PANEL_BYTES, sources[i] + 128 * place,
                 head == read);
    }
    if (panel % QUERY_BATCH == QUERY_BATCH - 1) commit_copies();
  }
}

// Goes through the tiles of all the block's shares. A warpgroup does so together.
struct TileWalk {
  Work work;
  int tile = 0, trimmed = false;
  int low, high;  // lane l has the slots of keys l and 32 + l

  INLINE TileWalk(const Work& first) : work(first) { read_slots(); }

  INLINE void read_slots() { low = work.slot(tile, threadIdx.x % 32), high = work.slot(tile, 32 + threadIdx.x % 32); }
  INLINE Pool pool() const { return work.pool(tile); }

  INLINE bool is_last(Trimmer<1>& trimmer, bool has_keys, int barrier) {
    if (!trimmed) trimmed = trimmer.trim(work, tile, has_keys, barrier);
    return tile + 1 == work.tiles;
  }

  // Gives whether there was one more.
  INLINE bool advance() {
    if (++tile == work.tiles) {
      if (!work.advance()) return false;
      tile = 0, trimmed = false;
      prefetch_query(work);
      __syncwarp();
    }
    read_slots();
    return true;
  }
};
