// Sparse attention over an FP8 cache for 8, 16 or 32 heads a block, on SM90.
//
// Tensor cores want more rows than so few heads can fill. Both products are therefore transposed: keys, then latent
// columns, are the rows, converted from e4m3 straight into registers, and the heads are the columns.
//
// A block stays on its SM and takes one share after another. Tiles go round a ring past three warpgroups: the loader
// gathers rows, the scorer turns them into weights, and the adder sums the weighted rows and stores the result.
#include "slim_adder.cuh"
#include "slim_scorer.cuh"

// The slots of a few tiles, read together. Lane l has those of keys l and 32 + l.
struct Slots {
  static constexpr int TILES = 4;
  int2 of_tile[TILES];

  INLINE void load(const Work& work, int first) {
#pragma unroll
    for (int i = 0; i < TILES; ++i)
      of_tile[i] = {work.slot(first + i, threadIdx.x % 32), work.slot(first + i, 32 + threadIdx.x % 32)};
  }
};

// A layer that reuses another's selection finds the slots gone from L2. Bringing them back needs no wait.
INLINE void prefetch_slots(const Work& work) {
  const int thread = threadIdx.x % 128, column = work.column(thread / 2, thread % 2 * 32);
  if (thread < 2 * Slots::TILES && column < work.args.topk) prefetch(work.slots + column);
}

INLINE void fetch_tile(const Arguments& args, Shared& shared, Turn turn, int2 slots) {
  const int warp = warp_in_group(), lane = threadIdx.x % 32, key = warp / 2 * 32 + lane;
  const u64 valid = args.held_keys(slots.x, slots.y);
  Note& note = shared.notes[turn.stage];
  note.emptied.await(turn.parity ^ 1);
  if (warp == 0 && lane == 0) note.valid = valid;
  note.filled.arrive(valid ? KEYS / WARPS : 0);
  if (valid && lane / 16 == warp % 2)
    copy_row(args, shared.tiles[turn.stage] + key * PITCH, warp < 2 ? slots.x : slots.y, note.filled);
  __syncwarp();
}

// Starts to read the slots from tile `first` on or, past this share's end, the next share's slots and query.
INLINE void look_ahead(Slots& slots, Work work, int first) {
  if (first >= work.tiles) {
    if (!work.advance()) return;
    first = 0;
#pragma unroll 1
    for (int at = threadIdx.x % 128 * 128; at < work.heads * 2 * HEAD_DIM; at += 128 * 128)
      prefetch(work.query(0) + at);
  }
  slots.load(work, first);
}

INLINE void run_loader(Work work, Shared& shared) {
  Turn turn;
  Slots next;
  next.load(work, 0);
  do {
    for (int first = 0; first < work.tiles; first += Slots::TILES) {
      const Slots slots = next;
#pragma unroll
      for (int i = 0; i < Slots::TILES; ++i) {
        if (first + i >= work.tiles) break;
        fetch_tile(work.args, shared, turn, slots.of_tile[i]);
        turn.advance();
        if (i == 0) look_ahead(next, work, first + Slots::TILES);
      }
    }
  } while (work.advance());
}

extern "C" __global__ void __launch_bounds__(384, 1) attend_slim(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *(Shared*)memory;
  const Work work(args);
  const int role = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);
  if (threadIdx.x < STAGES) {
    Note& note = shared.notes[threadIdx.x];
    note.filled.initialize(WARPS), note.weighed.initialize(WARPS), note.emptied.initialize(WARPS);
    publish_to_async();
  }
  __syncthreads();
  if (role == 0) {
    grow_registers<232>();
    follow_previous_kernel();
    run_scorer(work, shared);
  } else if (role == 1) {
    grow_registers<232>();
    follow_previous_kernel();
    run_adder(work, shared);
  } else {
    shrink_registers<40>();
    prefetch_slots(work);
    follow_previous_kernel();
    run_loader(work, shared);
  }
}
