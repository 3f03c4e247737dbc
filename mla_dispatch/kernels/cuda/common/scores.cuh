// The lightning indexer over a paged FP8 cache, but for the products: the kernel first defines a `Multiplier`.
//
// A unit is up to GROUP consecutive tokens of one request, which share each tile of 64 keys. The blocks split the
// tiles of a span of units evenly, by their real lengths. A block's warpgroups take its tiles in turn. Each warp copies
// its own 16 keys of a tile through its own ring, which stays full across units, so only a new query needs a barrier.
//
// Defined by the build: HEADS, PAGE_KEYS, QUANTIZE (the query is bf16), GROUP, WHOLE_GROUPS (every request has a
// multiple of GROUP tokens), WARPGROUPS, STAGES, UNITS_EACH, WEAVES.
#pragma once
#include "common/scores_deal.cuh"
#include "common/scores_keys.cuh"
#include "common/scores_query.cuh"

// By each warpgroup, while the previous kernel may still run. More would hold up the first tile and the query.
constexpr int PREFETCHED_TILES = !OVERLAPS ? 0 : GROUP == 1 ? 2 : 1;
// A tile's scores leave under the next tile's first product.
constexpr bool STORE_LATE = GROUP > 2 || Multiplier::LEAVES_GAPS;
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
INLINE int scored_row() { return threadIdx.x % 32 / 4 * 2 + threadIdx.x % 2; }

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
  for (const int step = WARPGROUPS * schedule.stride; tile < end; tile += step, position += step * TILE_KEYS) {
    u32 keys[4][4];
    float2 scales;
    Products products;
    stream.look_ahead(a, schedule);
    const bool cached = stream.take(keys, scales);
    multiplier.start(products, keys, 0);
    stream.fill(a);
    if (STORE_LATE) partial.store(a, unit, out);
    partial.scale = (lane % 2 ? scales.y : scales.x) * (Multiplier::UNIT / 2);
    partial.cached = cached, partial.position = position;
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

#if WEAVES
// As `score_unit`, for a woven one.
INLINE void score_woven(const Arguments& a, SharedQuery& shared, const Schedule& schedule, KeyStream& stream,
                        int number, int& tile, int end);
#endif

// Makes an even schedule, and brings in the first query and tile.
INLINE Schedule begin(const Arguments& a, Shared& shared, KeyStream& stream, int share) {
  const Schedule schedule(a, shared.schedule, share);
  if (schedule.is_empty()) return schedule;
  const Place place = find_entry(a, schedule, threadIdx.x % 32).read();
  const Query query(a, schedule, schedule.unit_of(schedule.first_tile));
  stream.start(a, place);
  query.store(shared.query);
  publish_to_async();
  __syncthreads();
  return schedule;
}

// As `begin`, for a small batch. If `guessing`, it starts before the previous kernel has ended, and gives false should
// that kernel then change the lengths or the table.
INLINE bool begin_dealt(const Arguments& a, Shared& shared, KeyStream& stream, bool guessing) {
  const Deal deal(a);
  const int token = deal.hand.number * UNIT_STEP, tokens = deal.has_tiles() ? tokens_of(deal.hand.unit) : 0;
  if (threadIdx.x % 32 < PREFETCHED_TILES) prefetch_keys(a, deal.place);
  if (guessing) {
    prefetch_query(a, token, tokens);
    follow_previous_kernel();
  }
  // All warps go by the first one's hand, so they stay together even if the lengths are still changing.
  if (threadIdx.x == 0) shared.schedule.hand = deal.hand, shared.schedule.units[0] = deal.hand.unit;
  const Query query(a, token, tokens, is_woven(deal.hand.unit));
  stream.start(a, deal.place);
  const bool changed = guessing && deal.has_changed(a);
  query.store(shared.query);
  publish_to_async();
  return !__syncthreads_or(changed);
}

// All that follows `begin`.
INLINE void score_share(const Arguments& a, Shared& shared, const Schedule& schedule, KeyStream& stream) {
  if (schedule.is_empty()) return;
  if (WHOLE_GROUPS) stream.set_policy(a, schedule);
  // Only now: publishing waits for the copies in flight, and more of them would hold up the first tile.
#pragma unroll
  for (int stage = 1; stage < STAGES; ++stage) stream.fill(a);

  int unit = schedule.unit_of(schedule.first_tile);
  for (int tile = schedule.first_tile + __shfl_sync(ALL_LANES, threadIdx.x / 128, 0) * schedule.stride;;) {
    const int end = schedule.units[unit].first_tile + tiles_of(schedule.units[unit].length);
    const int next = end < schedule.end_tile ? schedule.unit_of(end) : -1;
    if (next >= 0) prefetch_query(a, schedule.first_token(next), tokens_of(schedule.units[next]));
    const int last = __shfl_sync(ALL_LANES, min(end, schedule.end_tile), 0);
#if WEAVES
    if (WHOLE_GROUPS || __any_sync(ALL_LANES, is_woven(schedule.units[unit])))
      score_woven(a, shared.query, schedule, stream, unit, tile, last);
    else
#endif
      score_unit(a, shared.query, schedule, stream, unit, tile, last);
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
  Schedule schedule;
  KeyStream stream(a, shared.rings[threadIdx.x / 32][0]);
  // Whatever the lengths and the table hold, they lead only to addresses inside the tensors. So a decode batch guesses
  // that they are final. A ragged one cannot, since its token map is used unchecked.
  bool dealt = can_deal(a), guessing = OVERLAPS && dealt && (WHOLE_GROUPS || !a.requests);
  if (!guessing) follow_previous_kernel();
  // The votes show the compiler that a warp stays together, which keeps the main loop short.
  if (dealt) {
    for (; !__any_sync(ALL_LANES, begin_dealt(a, shared, stream, guessing)); guessing = false) wait_for_copies<0>();
    schedule = Schedule(shared.schedule);
    dealt = __any_sync(ALL_LANES, schedule.stride);
  }
  if (__builtin_expect(!dealt, 0)) schedule = begin(a, shared, stream, blockIdx.x);
  if (a.cleared && blockIdx.x == 0 && threadIdx.x < 2) a.cleared[threadIdx.x] = 0;
  score_share(a, shared, schedule, stream);
}
