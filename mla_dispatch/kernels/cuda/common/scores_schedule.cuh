// Which tiles of keys each block and warp of an indexer takes, and where they lie.
#pragma once
#include "common/visibility.cuh"

constexpr int THREADS = 128 * WARPGROUPS, WARPS = THREADS / 32;
constexpr int SPAN_UNITS = UNITS_EACH * THREADS;  // whose tiles the blocks share out together
constexpr int DIM = 128, TILE_KEYS = 64, WARP_KEYS = 16;
constexpr int MOST_EXTRA_TILES = 3;  // that a block takes on so as to stay within one unit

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

INLINE int tokens_of(const Unit& unit) { return WHOLE_GROUPS ? GROUP : unit.tokens; }

struct SharedSchedule {
  Unit units[SPAN_UNITS];
  int4 claim;  // this block's first tile, the one after its last, and their unit
  int warp_tiles[UNITS_EACH][WARPS];
};

INLINE int tiles_of(int length) { return (u32)(length + TILE_KEYS - 1) / TILE_KEYS; }

// Where the first token of a would-be unit stands in its request.
struct Opening {
  int request, later, previous_request;

  Opening() = default;

  INLINE Opening(const Arguments& a, int token) : request(token), later(0), previous_request(-1) {
    if (!WHOLE_GROUPS && a.requests) {
      request = a.requests[token], later = a.later[token], previous_request = a.requests[max(token - 1, 0)];
    } else if (GROUP > 1 || a.next_n > 1) {
      request = (u32)token / a.next_n, later = (request + 1) * a.next_n - 1 - token;
      if (later < a.next_n - 1) previous_request = request;
    }
  }
};

// This thread's units of a span, with all their reads in flight together.
// Groups are counted from a request's end, so only its first may be short. A token that starts none has length 0.
INLINE void describe_units(const Arguments& a, int first_unit, Unit (&units)[UNITS_EACH]) {
  const auto token_of = [&](int i) {
    return (first_unit + i * THREADS + (int)threadIdx.x) * (WHOLE_GROUPS ? GROUP : 1);
  };
#pragma unroll
  for (Unit& unit : units) unit = {};
  if (token_of(0) >= a.tokens) return;
  Opening openings[UNITS_EACH];
  int lengths[UNITS_EACH];
#pragma unroll
  for (int i = 0; i < UNITS_EACH; ++i) openings[i] = Opening(a, min(token_of(i), a.tokens - 1));
#pragma unroll
  for (int i = 0; i < UNITS_EACH; ++i) lengths[i] = __ldcg(a.seq_lens + openings[i].request * a.length_step);
  const int most_seen = a.most_seen ? __ldcg(a.most_seen) : 0x7fffffff;
#pragma unroll
  for (int i = 0; i < UNITS_EACH; ++i) {
    const auto [request, later, previous_request] = openings[i];
    const int token = token_of(i), tokens = WHOLE_GROUPS ? GROUP : min(later % GROUP + 1, a.tokens - token);
    const bool opens =
        WHOLE_GROUPS || token == a.first_token || request != previous_request || later % GROUP == GROUP - 1;
    const int seen = max(lengths[i], 0) - later;
    const int fewest = keys_seen(max(min(seen, most_seen), 0)),
              keys = keys_seen(max(min(seen + tokens - 1, most_seen), 0));
    if (token < a.tokens && opens && keys >= a.least_keys && fewest <= a.most_keys)
      units[i] = {request, tokens, min(keys, a.width)};
  }
}

// One block's even share of a run of tiles: its first, and the one after its last.
// Rounding only moves a boundary, and both of its blocks see it alike. Integer division would delay the first tile.
INLINE int2 split(int first_tile, int tiles, int block, int blocks) {
  const float share = __fdividef(tiles, blocks);
  const auto boundary = [&](int at) { return at == blocks ? tiles : min(__float2int_rn(at * share), tiles); };
  return {first_tile + boundary(block), first_tile + boundary(block + 1)};
}

// This block's tiles, and where each lies.
struct Schedule {
  const Unit* units;
  int first_unit, first_tile, end_tile;
  int lowest_unit = 0, unit_count;  // those that the tiles may be in

  Schedule() = default;

  // Each span of units is cut into `a.blocks` shares.
  INLINE Schedule(const Arguments& a, SharedSchedule& shared, int share) : units(shared.units) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int span = share < a.blocks ? 0 : (u32)share / a.blocks, block = share - span * a.blocks;
    first_unit = a.first_token + span * SPAN_UNITS;
    unit_count = min(SPAN_UNITS, (WHOLE_GROUPS ? a.tokens / GROUP : a.tokens) - first_unit);
    Unit own[UNITS_EACH];
    describe_units(a, first_unit, own);
#pragma unroll
    for (int i = 0; i < UNITS_EACH; ++i) {
      const int end = warp_prefix_sum(tiles_of(own[i].length));
      if (lane == 31) shared.warp_tiles[i][warp] = end;
      own[i].first_tile = end - tiles_of(own[i].length);
    }
    __syncthreads();
    int total = 0;
#pragma unroll
    for (int i = 0; i < UNITS_EACH; ++i) {
      const int of_warp = lane < WARPS ? shared.warp_tiles[i][lane] : 0;
      own[i].first_tile += total + __reduce_add_sync(ALL_LANES, lane < warp ? of_warp : 0);
      shared.units[i * THREADS + threadIdx.x] = own[i];
      total += __reduce_add_sync(ALL_LANES, of_warp);
    }
    const Unit& unit = own[0];
    const int spare = a.blocks - unit_count;
    // A block that crosses into another unit waits for its query. So where that costs few tiles, each unit gets whole
    // blocks: one, and its share of the spare ones.
    const bool by_unit = unit_count > 1 && spare > 0 && (i64)total * unit_count <= MOST_EXTRA_TILES * a.blocks * spare;
    const int2 even = split(0, total, block, a.blocks);
    first_tile = even.x, end_tile = even.y;
    if (by_unit && threadIdx.x < unit_count) {
      const float per_tile = __fdividef(spare, max(total, 1));
      const auto first_block = [&](int number, int tile) {
        return number == unit_count ? a.blocks : number + min((int)(tile * per_tile), spare);
      };
      const int tiles = tiles_of(unit.length), first = first_block(threadIdx.x, unit.first_tile);
      const int after = first_block(threadIdx.x + 1, unit.first_tile + tiles);
      if (first <= block && block < after) {
        const int2 part = split(unit.first_tile, tiles, block - first, after - first);
        shared.claim = {part.x, part.y, (int)threadIdx.x};
      }
    }
    __syncthreads();
    if (by_unit) first_tile = shared.claim.x, end_tile = shared.claim.y, lowest_unit = shared.claim.z, unit_count = 1;
  }

  INLINE bool is_empty() const { return first_tile == end_tile; }

  // The last unit that starts at or before the tile, which is never an empty one.
  INLINE int unit_of(int tile) const {
    int low = lowest_unit;
    for (int count = unit_count; count > 1; count -= count / 2)
      if (units[low + count / 2].first_tile <= tile) low += count / 2;
    return low;
  }

  // Reads this thread's lengths a second time.
  INLINE bool has_changed(const Arguments& a) const {
    Unit fresh[UNITS_EACH];
    describe_units(a, first_unit, fresh);
    bool changed = false;
#pragma unroll
    for (int i = 0; i < UNITS_EACH; ++i) changed |= fresh[i].length != units[i * THREADS + threadIdx.x].length;
    return changed;
  }

  INLINE i64 first_token(int unit) const { return (i64)(first_unit + unit) * (WHOLE_GROUPS ? GROUP : 1); }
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

// Of the `turn`th tile that this warp takes.
INLINE Entry find_entry(const Arguments& a, const Schedule& schedule, int turn) {
  const int tile = schedule.first_tile + threadIdx.x / 128 + turn * WARPGROUPS;
  if (tile >= schedule.end_tile) return {};
  const Unit unit = schedule.units[schedule.unit_of(tile)];
  const u32 position = (tile - unit.first_tile) * TILE_KEYS + warp_start();
  if (position >= unit.length) return {};
  return {a.table + unit.request * a.table_stride + position / PAGE_KEYS * a.page_step, position % PAGE_KEYS};
}
