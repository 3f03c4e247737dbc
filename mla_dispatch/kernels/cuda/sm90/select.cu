// Scores and picks for the long rows of a batch whose scores may not fit the buffer at once.
//
// Only the device knows how many pieces that takes, so one launch goes through them all: it scores as many tokens as
// fit at their real lengths, picks for them, and goes on. Each of those phases is a task for every block. Blocks draw
// tasks in order and wait only for earlier ones, so none waits for a block that has not started.
#include "common/mma.cuh"
#include "common/visibility.cuh"
#include "sm90/wgmma.cuh"

namespace scoring {
#include "sm90/scores_wgmma.cuh"
}
namespace picking {
#include "portable/top_k_pick.cuh"
}

using scoring::THREADS;
constexpr int ROWS_AT_ONCE = 16, WARMED_STRETCH = 2560;

struct Arguments {
  const u8 *index, *q;
  const float* weights;
  float* buffer;
  const int *table, *seq_lens, *requests, *later, *most_seen;
  int *out, *positions;
  u32* counters;  // tasks drawn, and tasks done; both start at 0
  i64 index_stride, table_stride, page_step, length_step, buffer_size;
  int num_pages, num_requests, tokens, next_n, width, table_tokens, least_keys;
};

// Tokens whose scores are in the buffer together.
struct Piece {
  int first, end, stride;

  INLINE float* scores(const Arguments& a) const { return a.buffer - (i64)first * stride; }
};

struct Shared {
  union {
    scoring::Shared scoring;
    picking::Shared picking;
  };
  picking::Row rows[ROWS_AT_ONCE + 1];
  Piece piece;
  int piece_number, task;
  u32 least[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch gives too little shared memory");

// These two list the fields in their order. Those that only the separate launches use are left 0.
INLINE picking::Arguments picking_arguments(const Arguments& a, const Piece& piece) {
  return {piece.scores(a), a.table,        a.seq_lens,  a.requests,    a.later,  a.most_seen, a.out,   a.positions,
          piece.stride,    a.table_stride, a.page_step, a.length_step, a.tokens, a.next_n,    a.width, a.table_tokens};
}

INLINE scoring::Arguments scoring_arguments(const Arguments& a, const Piece& piece) {
  return {a.index,        a.q,          a.weights,      piece.scores(a), a.table,
          a.seq_lens,     a.requests,   a.later,        a.most_seen,     nullptr,
          a.index_stride, piece.stride, a.table_stride, a.page_step,     a.length_step,
          a.num_pages,    piece.first,  piece.end,      a.next_n,        min(piece.stride, a.width),
          (int)gridDim.x, a.least_keys, 0x7fffffff};
}

INLINE bool has_long_request(const Arguments& a) {
  int longest = 0;
  for (int request = threadIdx.x; request < a.num_requests; request += THREADS)
    longest = max(longest, __ldcg(a.seq_lens + request * a.length_step));
  return __syncthreads_or(keys_seen(longest) >= a.least_keys);
}

// Moves on to the next piece, which starts at a long row. It is empty if there is none.
INLINE void advance(const Arguments& a, Shared& shared) {
  const picking::Arguments rows = picking_arguments(a, {});
  int first = shared.piece.end, count = 0;
  while (first < a.tokens) {
    __syncthreads();
    if (threadIdx.x == 0) shared.least[0] = shared.least[1] = min(scoring::SPAN_UNITS, a.tokens - first);
    __syncthreads();
    u32 first_long = ~0u, fitting = ~0u;
#pragma unroll
    for (int i = 0; i < scoring::SPAN_UNITS; i += THREADS) {
      const u32 number = i + threadIdx.x;
      const int keys = picking::describe_row(rows, min(first + number, a.tokens - 1)).keys(rows);
      if (keys < a.least_keys) continue;
      // Either this row is left out, or all are as wide as it is.
      first_long = min(first_long, number), fitting = min(fitting, max(number, (u32)a.buffer_size / (keys + 3 & ~3)));
    }
    first_long = __reduce_min_sync(ALL_LANES, first_long), fitting = __reduce_min_sync(ALL_LANES, fitting);
    if (threadIdx.x % 32 == 0) atomicMin(shared.least, first_long), atomicMin(shared.least + 1, fitting);
    __syncthreads();
    first += shared.least[0];
    if (shared.least[0] == 0) {
      count = shared.least[1];
      break;
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    shared.piece = {first, first + count, count ? (int)((u32)a.buffer_size / count & ~3) : 0};
    ++shared.piece_number;
  }
  __syncthreads();
}

INLINE void await_phase(const Arguments& a, int phase) {
  if (threadIdx.x == 0) wait_until_at_least(a.counters + 1, phase * gridDim.x);
  __syncthreads();
}

INLINE void score_piece(const Arguments& all, Shared& shared, int phase, int share) {
  const scoring::Arguments a = scoring_arguments(all, shared.piece);
  scoring::KeyStream stream(a, shared.scoring.rings[threadIdx.x / 32][0]);
  const scoring::Schedule schedule = scoring::begin(a, shared.scoring, stream, share);
  await_phase(all, phase);  // only now is the buffer needed
  scoring::score_share(a, shared.scoring, schedule, stream);
  wait_for_copies<0>();
}

// Each warp asks L2 for one stretch of the row's first scores.
INLINE void warm_scores(const picking::Arguments& a, const picking::Row& row) {
  const int first = threadIdx.x / 32 * WARMED_STRETCH, count = min(row.keys(a) - first, WARMED_STRETCH) & ~3;
  if (count > 0) prefetch_span(a.scores + row.token * a.score_stride + first, 4 * count);
}

INLINE void pick_for_piece(const Arguments& all, Shared& shared, int share) {
  const picking::Arguments a = picking_arguments(all, shared.piece);
  const auto is_ours = [&](const picking::Row& row) {
    return row.keys(a) >= all.least_keys && row.keys(a) <= a.score_stride;
  };
#pragma unroll 1
  for (int first = shared.piece.first + share; first < shared.piece.end; first += ROWS_AT_ONCE * gridDim.x) {
    // One thread reads a row's length, so that all agree even if it changes.
    const int token = first + threadIdx.x * gridDim.x;
    const bool exists = threadIdx.x < ROWS_AT_ONCE && token < shared.piece.end;
    if (threadIdx.x <= ROWS_AT_ONCE)
      shared.rows[threadIdx.x] = exists ? picking::describe_row(a, token) : picking::Row{};
    __syncthreads();
#pragma unroll 1
    for (int i = 0; i < ROWS_AT_ONCE; ++i) {
      const picking::Row row = shared.rows[i], next = shared.rows[i + 1];
      if (!__any_sync(ALL_LANES, is_ours(row))) continue;
      if (threadIdx.x % 32 == 0 && is_ours(next)) warm_scores(a, next);
      shared.picking.reset();
      picking::serve(a, row, shared.picking, {0, 1});
      __syncthreads();
    }
    __syncthreads();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) select(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *(Shared*)memory;
  if (threadIdx.x == 0) shared.piece = {}, shared.piece_number = -1;
  follow_previous_kernel();
  if (!has_long_request(a)) return;
  while (true) {
    if (threadIdx.x == 0) shared.task = atomicAdd(a.counters, 1);
    __syncthreads();
    const int task = __shfl_sync(ALL_LANES, shared.task, 0), phase = (u32)task / gridDim.x;
    while (__any_sync(ALL_LANES, shared.piece_number < phase / 2)) advance(a, shared);
    const bool finished = __any_sync(ALL_LANES, shared.piece.first == shared.piece.end);
    if (!finished) {
      const int share = task - phase * gridDim.x;
      if (phase % 2) await_phase(a, phase), pick_for_piece(a, shared, share);
      else score_piece(a, shared, phase, share);
    }
    __syncthreads();
    if (threadIdx.x == 0) __threadfence(), atomicAdd(a.counters + 1, 1);
    if (finished) return;
  }
}
