// Which tiles of keys each block and warp of an indexer takes, and where they lie.
#pragma once
#include "common/visibility.cuh"

constexpr int THREADS = 128 * WARPGROUPS, WARPS = THREADS / 32;
constexpr int SPAN_UNITS = UNITS_EACH * THREADS;  // whose tiles the blocks share out together
constexpr int DIM = 128, TILE_KEYS = 64, WARP_KEYS = 16;
constexpr int UNIT_STEP = WHOLE_GROUPS ? GROUP : 1;  // tokens from one would-be unit to the next

struct Arguments {
  const u8 *index, *q;
  const float* weights;
  float* out;
  const int *table, *seq_lens, *requests, *later;  // the last two are null in a decode batch
  const int* most_seen;                            // may be null
  u32* cleared;                                    // two counters to set to 0 for a later launch, or null
  i64 index_stride, out_stride, table_stride, page_step, length_step;
  int num_pages, first_token, tokens, next_n, width, blocks;  // the first token is 0 with WHOLE_GROUPS
  int least_keys, most_keys;                                  // a token that sees fewer or more needs no scores
  int num_requests, warmed_pages;
};

struct alignas(16) Unit {
  int request, tokens, length, first_tile;
};

// Added to the `tokens` of a unit that is not its request's last, which then goes through sm90/scores_woven.cuh. A last
// one may be a single decode token, on which four products would be wasted.
constexpr int NOT_LAST = WEAVES ? 8 : 0;

INLINE int tokens_of(const Unit& unit) { return WHOLE_GROUPS ? GROUP : unit.tokens & ~NOT_LAST; }
INLINE bool is_woven(const Unit& unit) { return WHOLE_GROUPS ? WEAVES : unit.tokens & NOT_LAST; }

// A block that has one unit to itself takes every `parts`th of its tiles.
struct Hand {
  Unit unit;
  int number, part, parts;  // no parts: whole blocks cannot share this batch fairly
};

struct SharedSchedule {
  Unit units[SPAN_UNITS];
  Hand hand;
  int warp_tiles[UNITS_EACH][WARPS];
};

INLINE int tiles_of(int length) { return (u32)(length + TILE_KEYS - 1) / TILE_KEYS; }

// A would-be unit, as it is read. Nothing waits for its length until `unit` is called.
struct Opening {
  int token, request, later, previous_request = -1;
  int length, most_seen;

  Opening() = default;

  INLINE Opening(const Arguments& a, int number) : token(number * UNIT_STEP) {
    const int known = min(token, a.tokens - 1);
    if (!WHOLE_GROUPS && a.requests) {
      request = a.requests[known], later = a.later[known], previous_request = a.requests[max(known - 1, 0)];
    } else if (WHOLE_GROUPS && a.next_n == GROUP) {
      request = (u32)known / GROUP, later = GROUP - 1;
    } else {
      request = (u32)known / a.next_n, later = (request + 1) * a.next_n - 1 - known;
      if (later < a.next_n - 1) previous_request = request;
    }
  }

  INLINE void read(const Arguments& a) {
    length = __ldcg(a.seq_lens + request * a.length_step), most_seen = a.most_seen ? __ldcg(a.most_seen) : 0x7fffffff;
  }

  // Groups are counted from a request's end, so only its first may be short. A token that starts none has length 0.
  INLINE Unit unit(const Arguments& a) const {
    const int tokens = WHOLE_GROUPS ? GROUP : min(later % GROUP + 1, a.tokens - token), seen = max(length, 0) - later;
    const bool opens =
        WHOLE_GROUPS || token == a.first_token || request != previous_request || later % GROUP == GROUP - 1;
    const int fewest = keys_seen(max(min(seen, most_seen), 0)),
              keys = keys_seen(max(min(seen + tokens - 1, most_seen), 0));
    const bool wanted = token < a.tokens && opens && keys >= a.least_keys && fewest <= a.most_keys;
    return {request, tokens + (later >= GROUP) * NOT_LAST, wanted ? min(keys, a.width) : 0};
  }
};

// Some would-be units, `step` apart, with all their reads in flight together.
template <int COUNT>
INLINE void read_openings(const Arguments& a, int first, int step, Opening (&openings)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) openings[i] = Opening(a, first + i * step);
#pragma unroll
  for (Opening& opening : openings) opening.read(a);
}

// This block's tiles, and where each lies.
struct Schedule {
  const Unit* units;
  int first_unit, first_tile, end_tile;
  int unit_count, stride = 1;  // from one of the block's tiles to the next

  Schedule() = default;

  INLINE Schedule(SharedSchedule& shared) : units(shared.units) {
    const Hand& hand = shared.hand;
    first_unit = hand.number, unit_count = 1;
    first_tile = hand.part, end_tile = tiles_of(hand.unit.length), stride = hand.parts;
  }

  // Each span of units is cut into `a.blocks` shares.
  INLINE Schedule(const Arguments& a, SharedSchedule& shared, int share) : units(shared.units) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int span = share < a.blocks ? 0 : (u32)share / a.blocks, block = share - span * a.blocks;
    first_unit = a.first_token + span * SPAN_UNITS;
    unit_count = min(SPAN_UNITS, a.tokens / UNIT_STEP - first_unit);
    Unit own[UNITS_EACH];
    Opening openings[UNITS_EACH];
    read_openings(a, first_unit + threadIdx.x, THREADS, openings);
#pragma unroll
    for (int i = 0; i < UNITS_EACH; ++i) {
      if (i && i * THREADS >= unit_count) break;
      own[i] = openings[i].unit(a);
      const int end = warp_prefix_sum(tiles_of(own[i].length));
      if (lane == 31) shared.warp_tiles[i][warp] = end;
      own[i].first_tile = end - tiles_of(own[i].length);
    }
    __syncthreads();
    int total = 0;
#pragma unroll
    for (int i = 0; i < UNITS_EACH; ++i) {
      if (i && i * THREADS >= unit_count) break;
      const int of_warp = lane < WARPS ? shared.warp_tiles[i][lane] : 0;
      own[i].first_tile += total + __reduce_add_sync(ALL_LANES, lane < warp ? of_warp : 0);
      shared.units[i * THREADS + threadIdx.x] = own[i];
      total += __reduce_add_sync(ALL_LANES, of_warp);
    }
    // Rounding only moves a boundary, and both of its blocks see it alike. Integer division would take longer.
    const float each = __fdividef(total, a.blocks);
    const auto boundary = [&](int at) { return at == a.blocks ? total : min(__float2int_rn(at * each), total); };
    first_tile = boundary(block), end_tile = boundary(block + 1);
    __syncthreads();
  }

  INLINE bool is_empty() const { return first_tile >= end_tile; }

  // The last unit that starts at or before the tile, which is never an empty one.
  INLINE int unit_of(int tile) const {
    int low = 0;
    for (int count = unit_count; count > 1; count -= count / 2)
      if (units[low + count / 2].first_tile <= tile) low += count / 2;
    return low;
  }

  INLINE i64 first_token(int unit) const { return (i64)(first_unit + unit) * UNIT_STEP; }
};

// Where in a tile this warp's keys start.
INLINE u32 warp_start() { return threadIdx.x / 32 % 4 * WARP_KEYS; }

// Where a warp's 16 keys of one tile are.
struct Place {
  u32 page, row;

  INLINE bool is_cached(const Arguments& a) const { return page < a.num_pages; }
  INLINE u32 keys_to_scales() const { return PAGE_KEYS * DIM - row * (DIM - 4); }
};

// A place, before its page has been read from the table.
struct Entry {
  const int* page = nullptr;
  u32 row = 0;

  INLINE Place read() const { return {page ? __ldcg(page) : ~0u, row}; }
};

INLINE Entry entry_at(const Arguments& a, const Unit& unit, u32 position) {
  if (position >= unit.length) return {};
  return {a.table + unit.request * a.table_stride + position / PAGE_KEYS * a.page_step, position % PAGE_KEYS};
}

// Of the `turn`th tile that this warp takes.
INLINE Entry find_entry(const Arguments& a, const Schedule& schedule, int turn) {
  const int tile = schedule.first_tile + (threadIdx.x / 128 + turn * WARPGROUPS) * schedule.stride;
  if (tile >= schedule.end_tile) return {};
  const Unit unit = schedule.units[schedule.unit_of(tile)];
  return entry_at(a, unit, (tile - unit.first_tile) * TILE_KEYS + warp_start());
}
