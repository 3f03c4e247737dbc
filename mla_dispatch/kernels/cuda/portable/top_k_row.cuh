// One row of the top-k: what it sees, the memory that its blocks work in, and how its picks become slots.
#pragma once
#include "common/visibility.cuh"
#include "portable/top_k_ptx.cuh"

constexpr int THREADS = 128 * WARPGROUPS, WARPS = THREADS / 32;
constexpr int PICKS = PICK_COUNT - FIRST - LAST;  // those that the scores decide
constexpr int BINS = 256, MOST_TIES = 512;

// A warp takes a chunk of scores as QUADS stretches of 128, and each lane four in a row from every stretch.
constexpr int HELD = 4 * QUADS, CHUNK = 32 * HELD, CAPACITY = WARPS * CHUNK;

struct Arguments {
  const float* scores;
  const int *table, *seq_lens;
  const int *requests, *later;  // null in a decode batch
  const int* most_seen;         // may be null, as may `positions`
  int *out, *positions;
  i64 score_stride, table_stride, page_step, length_step;
  int tokens, next_n, width, table_tokens;
  int most_keys;     // a row that sees more is left alone
  int outlier_keys;  // above this, a row may be one for top_k_outliers.cu; 0 if that is not launched
  int warmed_keys;   // of each row, fetched to L2 before its length is known
  int teams, team_size;
  int pooled_keys;  // without clusters, a row with more to decide among gets its whole team; at least CAPACITY
  u8* mailboxes;    // one for each block of such teams
};

struct Row {
  int token, request, seen;  // `seen` counts tokens

  INLINE int keys(const Arguments& a) const { return min(keys_seen(seen), a.width); }

  // What the table's pages hold: tokens with groups, and else keys.
  INLINE u32 places(const Arguments& a) const { return PICK_TOKENS > 1 ? seen : keys(a); }
  INLINE u32 pages(const Arguments& a) const { return (places(a) + PAGE_SIZE - 1) / PAGE_SIZE; }
  INLINE const int* table(const Arguments& a) const { return a.table + request * a.table_stride; }
};

// The bin in which a histogram reaches a count, and the counts before and in it.
struct alignas(16) Cut {
  u32 bin, above, within;
};

// Spreads the scores from `top` down to `bottom` evenly over the bins. All others, and NaN, go to the nearer end.
struct alignas(16) Ramp {
  static constexpr float ROUNDER = 0x1p23f;  // adding it rounds, and leaves the result in the low bits

  float top, span, slope, offset;

  Ramp() = default;

  INLINE Ramp(float top, float bottom) : top(top) {
    span = fmaxf(fmaxf(top - bottom, 0x1p-20f * fabsf(top)), 1e-30f);
    slope = fast_reciprocal(span), offset = top * slope;
  }

  // ROUNDER plus the score's bin.
  INLINE float mark(float score) const { return fmaf(__saturatef(fmaf(score, -slope, offset)), BINS - 1, ROUNDER); }

  static INLINE void count(u32* histogram, float mark) {
    count_in_shared(4 * __float_as_uint(mark) + (shared_address(histogram) - 4 * __float_as_uint(ROUNDER)));
  }

  INLINE float score_at(float bin) const { return top - span * (bin * (1.0f / (BINS - 1))); }

  // A finer ramp for one bin. The two at the ends have no bound, so theirs is a guess.
  INLINE Ramp around(u32 bin) const {
    constexpr float BEYOND = 8 * BINS;
    return {score_at(bin == 0 ? -BEYOND : bin - 0.7f), score_at(bin == BINS - 1 ? BEYOND : bin + 0.7f)};
  }
};

struct Shared {
  float scores[CAPACITY];
  u32 keys[CAPACITY];  // of those scores, if they were filtered
  u64 ties[MOST_TIES];
  u32 histogram[BINS], sample_histogram[BINS];
  Cut cut;
  Ramp ramp;
  uint2 of_warp[WARPS];
  Row row;
  int settled;
  u32 listed, won, tied;
  u32 winners[PICKS + 1];
  int pages[STAGED_PAGES];

  INLINE void reset() {
    if (threadIdx.x < BINS) histogram[threadIdx.x] = sample_histogram[threadIdx.x] = 0;
#pragma unroll
    for (int i = 0; i < MOST_TIES; i += THREADS)
      if (i + threadIdx.x < MOST_TIES) ties[i + threadIdx.x] = 0;
    if (threadIdx.x == 0) listed = won = tied = 0;
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch gives too little shared memory");

// The blocks that work on a row: one alone, the first `blocks` of a cluster, or those of top_k_pool.cuh.
struct Team {
  int rank, blocks;

  INLINE bool is_cluster() const { return CLUSTERS && blocks > 1; }
  INLINE int holders() const { return CLUSTERS ? blocks : 1; }  // those whose shared memory the scores end up in
};

// Through a shuffle, which shows the compiler that a warp's lanes branch alike.
INLINE int warp_number() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

// A row, as it is read. Nothing waits for the reads until `row` is called.
struct Reading {
  int token, request, later = 0, length, most;

  Reading() = default;

  INLINE Reading(const Arguments& a, int token) : token(token), request(token) {
    if (a.next_n == 0) {
      request = a.requests[token], later = a.later[token];
    } else if (a.next_n > 1) {
      request = (u32)token / a.next_n, later = (request + 1) * a.next_n - 1 - token;
    }
    repeat(a);
  }

  INLINE void repeat(const Arguments& a) {
    length = __ldcg(a.seq_lens + request * a.length_step), most = a.most_seen ? __ldcg(a.most_seen) : 0x7fffffff;
  }

  INLINE Row row(const Arguments& a) const {
    const int seen = max(min(max(length, 0) - later, most), 0);
    return {token, request, PICK_TOKENS > 1 ? min(seen, a.table_tokens) : seen};
  }
};

INLINE Row describe_row(const Arguments& a, int token) { return Reading(a, token).row(a); }

// Resets `shared`, and tells the whole block what its last thread has read.
INLINE Row begin_row(const Arguments& a, int token, const Reading& reading, Shared& shared) {
  shared.reset();
  if (threadIdx.x == THREADS - 1) shared.row = reading.row(a);
  __syncthreads();
  return {token, shared.row.request, __shfl_sync(ALL_LANES, shared.row.seen, 0)};
}

INLINE void warm_scores(const Arguments& a, int token) {
  if (HELD * threadIdx.x < a.warmed_keys) prefetch(a.scores + token * a.score_stride + HELD * threadIdx.x);
}

// Rows that see more keys than this are outliers: each is a good part of the whole batch. For a warp to call.
constexpr int MOST_OUTLIERS = 14;
INLINE int outlier_bound(const Arguments& a) {
  u32 sixteenths = 0;
#pragma unroll 1
  for (int base = threadIdx.x % 32; base < a.tokens; base += 8 * 32) {
    Reading readings[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) readings[i] = Reading(a, min(base + 32 * i, a.tokens - 1));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 keys = readings[i].row(a).keys(a);
      if (base + 32 * i < a.tokens && keys <= a.most_keys) sixteenths += (keys + 15) / 16;
    }
  }
  return max((__reduce_add_sync(ALL_LANES, sixteenths) / (MOST_OUTLIERS + 1) + 1) * 16, a.outlier_keys);
}

// Starts to copy the row's pages, if they fit.
INLINE void stage_pages(const Arguments& a, const Row& row, Shared& shared) {
  if (row.pages(a) > STAGED_PAGES) return;
  const int* source = row.table(a) + threadIdx.x * a.page_step;
#pragma unroll 1
  for (u32 page = threadIdx.x; page < row.pages(a); page += THREADS, source += THREADS * a.page_step)
    copy_word(shared_address(shared.pages + page), source);
}

INLINE int slot_at(u32 page, u32 place) {
  const int slot = page * PAGE_SIZE + place % PAGE_SIZE;
  return page <= 0x7fffffff / PAGE_SIZE && ((PAGE_SIZE & PAGE_SIZE - 1) == 0 || slot >= 0) ? slot : -1;
}

// Column `first + i` gets place_of(i), for each i below `count`, or -1 if the row has no such place.
template <typename PlaceOf, typename PageOf>
INLINE void write_columns(const Arguments& a, const Row& row, int first, int count, PlaceOf place_of, PageOf page_of) {
  constexpr int AT_ONCE = ((WIDTH < 2048 ? WIDTH : 2048) + THREADS - 1) / THREADS;
  const i64 start = (i64)row.token * WIDTH + first;
  const u32 places = row.places(a);
#pragma unroll 1
  for (int base = threadIdx.x; base < count; base += AT_ONCE * THREADS) {
    u32 place[AT_ONCE], page[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) place[i] = base + i * THREADS < count ? place_of(base + i * THREADS) : ~0u;
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) page[i] = place[i] < places ? page_of(place[i] / PAGE_SIZE) : ~0u;
    int* slots = a.out + start + base;
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i)
      store_if(base + i * THREADS < count, slots + i * THREADS, slot_at(page[i], place[i]));
    if (!a.positions) continue;
#pragma unroll 1
    for (int i = base; i < min(count, base + AT_ONCE * THREADS); i += THREADS)
      a.positions[start + i] = place_of(i) < places ? place_of(i) : ~0u;
  }
}

// `count` of the picks that the scores decided, from the `first` on.
INLINE void write_winners(const Arguments& a, const Row& row, const Shared& shared, int first, int count) {
  const auto place_of = [&](u32 i) { return shared.winners[i / PICK_TOKENS] * PICK_TOKENS + i % PICK_TOKENS; };
  const int column = (FIRST + first) * PICK_TOKENS;
  if (row.pages(a) <= STAGED_PAGES)
    write_columns(a, row, column, count * PICK_TOKENS, place_of, [&](u32 page) { return shared.pages[page]; });
  else
    write_columns(a, row, column, count * PICK_TOKENS, place_of,
                  [&](u32 page) { return row.table(a)[page * a.page_step]; });
}

// All that no score decides: the forced keys, the tail and the padding, and in a short row every key.
INLINE void write_rest(const Arguments& a, const Row& row) {
  const int keys = row.keys(a), picked = min(keys, PICK_COUNT) * PICK_TOKENS, dropped = keys * PICK_TOKENS - picked;
  const auto write = [&](int first, int end, int skipped) {
    const auto place_of = [&](int i) -> u32 {
      return first + i < picked + (PICK_TOKENS > 1 ? PICK_TOKENS - 1 + LAG : 0) ? first + i + skipped : ~0u;
    };
    write_columns(a, row, first, end - first, place_of, [&](u32 page) { return row.table(a)[page * a.page_step]; });
  };
  if (FIRST) write(0, FIRST * PICK_TOKENS, 0);
  write((FIRST + (dropped ? PICKS : 0)) * PICK_TOKENS, WIDTH, dropped);
}
