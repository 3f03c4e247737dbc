// The lightning indexer over a paged FP8 cache, but for the products: the kernel first defines a `Multiplier`.
//
// A unit is up to GROUP consecutive tokens of one request, which share each tile of 64 keys. The blocks split the
// tiles of a span of units evenly, by their real lengths. A block's warpgroups take its tiles in turn. Each warp copies
// its own 16 keys of a tile through its own ring, which stays full across units, so only a new query needs a barrier.
//
// Defined by the build: HEADS, PAGE_KEYS, QUANTIZE (the query is bf16), GROUP, WHOLE_GROUPS (every request has a
// multiple of GROUP tokens), WARPGROUPS, STAGES, UNITS_EACH.
#pragma once
#include "common/scores_keys.cuh"
#include "common/scores_query.cuh"

constexpr int PREFETCHED_TILES = GROUP == 1 ? 2 : 1;  // by each warpgroup; more would hold up a large query
constexpr bool STORE_LATE = GROUP > 2;                // a tile's scores leave under the next tile's first product
static_assert(HEADS <= 64 && PAGE_KEYS % WARP_KEYS == 0);

struct Shared {
  SharedQuery query;
  Stage rings[WARPS][STAGES];
  SharedSchedule schedule;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Exact, and unlike fmaxf it keeps NaN.
INLINE float twice_relu(float x) { return x + fabsf(x); }

// Twice this thread's part of the scores of its two keys.
INLINE float2 weigh(const Products& d, const float2 (&gains)[COLUMNS / 8]) {
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < COLUMNS / 8; ++i)
#pragma unroll
    for (int j = 0; j < 4; ++j) sums[j] = fmaf(twice_relu(d[i][j]), j % 2 ? gains[i].y : gains[i].x, sums[j]);
  return {sums[0] + sums[1], sums[2] + sums[3]};
}

// Two lanes each hold a part of two sums. The upper lane gets the second sum, and the lower the first.
INLINE float exchange_sum(float first, float second, bool upper, int distance) {
  return (upper ? second : first) + __shfl_xor_sync(ALL_LANES, upper ? first : second, distance);
}

// The key whose score this lane ends up with.
INLINE int scored_row() { return threadIdx.x % 32 / 4 + threadIdx.x % 2 * 8; }

// A tile's scores, still spread over each quad.
struct Partial {
  float2 parts[GROUP] = {};
  float scale = 0;
  bool cached = false;
  int position = 0x7fffffff;

  // Half of each quad ends up with the scores of the even tokens, and half with those of the odd.
  static INLINE bool odd_token() { return threadIdx.x & 2; }

  // `out` is the row of this lane's first token.
  INLINE void store(const Arguments& a, const Unit& unit, float* out) const {
    float sums[GROUP + 1] = {};
#pragma unroll
    for (int i = 0; i < GROUP; ++i) sums[i] = exchange_sum(parts[i].x, parts[i].y, threadIdx.x & 1, 1);
#pragma unroll
    for (int i = 0; i < GROUP; i += 2) {
      const float sum = exchange_sum(sums[i], sums[i + 1], odd_token(), 2);
      store_if(position < unit.length && i + odd_token() < tokens_of(unit), out + i * a.out_stride + position,
               __float_as_uint(cached ? sum * scale : minus_infinity()));
    }
  }
};

// Scores this warpgroup's tiles of a unit whose query is in shared memory, and moves `tile` up to `end` or past it.
INLINE void score_unit(const Arguments& a, const SharedQuery& shared, const Schedule& schedule, KeyStream& stream,
                       int number, int& tile, int end) {
  const Unit unit = schedule.units[number];
  const int lane = threadIdx.x % 32;
  const Multiplier multiplier(shared);
  float2 gains[GROUP][COLUMNS / 8];
#pragma unroll
  for (int member = 0; member < GROUP; ++member)
#pragma unroll
    for (int i = 0; i < COLUMNS / 8; ++i) gains[member][i] = ((const float2*)shared.gains[member])[4 * i + lane % 4];
  int position = (tile - unit.first_tile) * TILE_KEYS + warp_start() + scored_row();
  float* out = kept(a.out + (schedule.first_token(number) + Partial::odd_token()) * a.out_stride);

  Partial partial;
  for (; tile < end; tile += WARPGROUPS, position += WARPGROUPS * TILE_KEYS) {
    u32 keys[4][4];
    float scale;
    Products products;
    stream.look_ahead(a, schedule);
    const bool cached = stream.take(keys, scale);
    multiplier.start(products, keys, 0);
    stream.fill(a);
    if (STORE_LATE) partial.store(a, unit, out);
    partial.scale = scale * (Multiplier::UNIT / 2), partial.cached = cached, partial.position = position;
#pragma unroll
    for (int member = 0; member < GROUP; ++member) {
      if (member) {
        if (member >= tokens_of(unit)) break;
        multiplier.start(products, keys, member);
      }
      multiplier.await(products);
      partial.parts[member] = weigh(products, gains[member]);
    }
    if (!STORE_LATE) partial.store(a, unit, out);
  }
  if (STORE_LATE) partial.store(a, unit, out);
}

// Makes the schedule, and brings in the first query and tile. If `guessing`, it starts before the previous kernel has
// ended, and gives false should that kernel then change the lengths or the table.
INLINE bool begin(const Arguments& a, Shared& shared, Schedule& schedule, KeyStream& stream, int share, bool guessing) {
  const int lane = threadIdx.x % 32;
  schedule = Schedule(a, shared.schedule, share);
  if (schedule.is_empty()) {
    if (guessing) follow_previous_kernel();
    return !__syncthreads_or(guessing && schedule.has_changed(a));
  }
  const Entry entry = find_entry(a, schedule, lane);
  const Place place = entry.read();
  const int unit = schedule.unit_of(schedule.first_tile);
  if (guessing) {
    prefetch_query(a, schedule, unit);
    if (lane < PREFETCHED_TILES) prefetch_keys(a, place);
    follow_previous_kernel();
  }
  const Query query(a, schedule, unit);
  stream.start(a, place);
  const bool changed = guessing && (entry.read().page != place.page | schedule.has_changed(a));
  query.store(shared.query);
  publish_to_async();
  return !__syncthreads_or(changed);
}

// All that follows `begin`.
INLINE void score_share(const Arguments& a, Shared& shared, const Schedule& schedule, KeyStream& stream) {
  if (schedule.is_empty()) return;
  // Only now: publishing waits for the copies in flight, and more of them would hold up the first tile.
#pragma unroll
  for (int stage = 1; stage < STAGES; ++stage) stream.fill(a);

  int unit = schedule.unit_of(schedule.first_tile);
  for (int tile = schedule.first_tile + __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);;) {
    const int end = schedule.units[unit].first_tile + tiles_of(schedule.units[unit].length);
    const int next = end < schedule.end_tile ? schedule.unit_of(end) : -1;
    if (next >= 0) prefetch_query(a, schedule, next);
    score_unit(a, shared.query, schedule, stream, unit, tile, min(end, schedule.end_tile));
    if (next < 0) return;
    unit = next;
    const Query query(a, schedule, unit);
    __syncthreads();
    query.store(shared.query);
    publish_to_async();
    __syncthreads();
  }
}

INLINE void run_scores(const Arguments& a) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *(Shared*)memory;
  warm_first_pages(a);
  Schedule schedule;
  KeyStream stream(a, shared.rings[threadIdx.x / 32][0], scored_row());

  // Whatever the lengths and the table hold, they lead only to addresses inside the tensors. So a decode batch guesses
  // that they are final. A ragged one cannot, since its token map is used unchecked.
  if (a.requests) follow_previous_kernel();
  // The vote shows the compiler that a warp stays together, which keeps the main loop short.
  if (!OVERLAPS || a.requests || !__any_sync(ALL_LANES, begin(a, shared, schedule, stream, blockIdx.x, true))) {
    wait_for_copies<0>();
    begin(a, shared, schedule, stream, blockIdx.x, false);
  }
  if (a.cleared && blockIdx.x == 0 && threadIdx.x < 2) a.cleared[threadIdx.x] = 0;
  score_share(a, shared, schedule, stream);
}
