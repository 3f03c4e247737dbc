// The lightning indexer on SM90, over a paged FP8 cache.
//
// A unit is up to GROUP consecutive tokens of one request, which share each tile of 64 keys. The blocks split the
// tiles of THREADS units evenly, by their real lengths. A block's warpgroups take its tiles in turn. Each warp copies
// its own 16 keys of a tile through its own ring, which stays full across units, so only a new query needs a barrier.
//
// Defined by the build: HEADS, PAGE_SIZE, QUANTIZE (the query is bf16), GROUP, WHOLE_GROUPS (every request has a
// multiple of GROUP tokens), WARPGROUPS, STAGES.
#include "scores_schedule.cuh"
#include "wgmma.cuh"

constexpr int COLUMNS = HEADS <= 32 ? 32 : 64;  // heads, padded
constexpr int QUERY_CHUNKS = COLUMNS * DIM / 16, CHUNKS_EACH = (QUERY_CHUNKS + THREADS - 1) / THREADS;
constexpr int PREFETCHED_TILES = GROUP == 1 ? 2 : 1;  // by each warpgroup; more would hold up a large query
static_assert(HEADS <= 64 && PAGE_SIZE % WARP_KEYS == 0);

// A warp's part of one tile.
struct alignas(128) Stage {
  u8 keys[WARP_KEYS * DIM];
  float scales[WARP_KEYS];
};

struct Shared {
  u8 queries[GROUP][COLUMNS * DIM];
  float gains[GROUP][COLUMNS];
  Stage rings[WARPS][STAGES];
  SharedSchedule schedule;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

INLINE void copy_if(bool wanted, u32 target, const void* source) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async.cg.shared.global [%1], [%2], 16;}"
               ::"r"((int)wanted), "r"(target), "l"(source)
               : "memory");
}

// Makes the compiler keep a value in a register, where it would work it out again for every tile.
INLINE u32 kept(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <class T>
INLINE T* kept(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

INLINE void prefetch_query(const Arguments& a, const Schedule& schedule, int unit) {
  constexpr int TOKEN_BYTES = HEADS * DIM * (QUANTIZE ? 2 : 1);
  const i64 token = schedule.first_token(unit);
  const int tokens = schedule.units[unit].tokens;
#pragma unroll
  for (int i = 0; i * 128 * THREADS < GROUP * TOKEN_BYTES; ++i) {
    const int at = 128 * (i * THREADS + threadIdx.x);
    if (at < tokens * TOKEN_BYTES) prefetch(a.q + token * TOKEN_BYTES + at);
  }
  if (8 * threadIdx.x < tokens * HEADS) prefetch(a.weights + token * HEADS + 8 * threadIdx.x);
}

INLINE void prefetch_keys(const Arguments& a, Place place) {
  if (!place.is_cached(a)) return;
  const u8* keys = a.index + place.page * a.index_stride + place.row * DIM;
  prefetch_span(keys, sizeof(Stage::keys));
  prefetch(keys + place.keys_to_scales());
}

// One thread's share of a unit's query: 16 values of a head, CHUNKS_EACH times for each token.
struct Query {
  uint4 values[GROUP][CHUNKS_EACH][QUANTIZE ? 2 : 1] = {};
  float weights[GROUP][CHUNKS_EACH] = {};

  INLINE Query(const Arguments& a, i64 token, int tokens) {
#pragma unroll
    for (int member = 0; member < GROUP; ++member)
#pragma unroll
      for (int i = 0; i < CHUNKS_EACH; ++i) {
        const int chunk = threadIdx.x + i * THREADS;
        if (member >= tokens || chunk >= HEADS * 8) continue;
        const uint4* source = (const uint4*)a.q + ((token + member) * HEADS * 8 + chunk) * (QUANTIZE ? 2 : 1);
        values[member][i][0] = __ldcg(source);
        if (QUANTIZE) values[member][i][QUANTIZE] = __ldcg(source + 1);
        weights[member][i] = __ldcg(a.weights + (token + member) * HEADS + chunk / 8);
      }
  }

  // As `codec.quantize_index`. Eight lanes hold a head.
  static INLINE float quantize(uint4& codes, const uint4& low, const uint4& high) {
    const u32 pairs[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    float x[16], amax = 1e-4f;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      x[i] = i % 2 ? high_bf16(pairs[i / 2]) : low_bf16(pairs[i / 2]);
      amax = fmaxf(amax, fabsf(x[i]));
    }
    amax = quad_max(amax);
    const u32 bits = __float_as_uint(fmaxf(amax, __shfl_xor_sync(ALL_LANES, amax, 4)));
    const u32 exponent = bits < 0x7f800000u ? ((bits + 0x1fffff) >> 23) - 8 : 253;  // 448 is 1.75 x 2^8
    const float inverse = power_of_two(254 - exponent);
    u32 words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      asm("{.reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, %2, %1; cvt.rn.satfinite.e4m3x2.f32 b, %4, %3;"
          "mov.b32 %0, {a, b};}"
          : "=r"(words[i])
          : "f"(x[4 * i] * inverse), "f"(x[4 * i + 1] * inverse), "f"(x[4 * i + 2] * inverse),
            "f"(x[4 * i + 3] * inverse));
    codes = {words[0], words[1], words[2], words[3]};
    return power_of_two(exponent);
  }

  INLINE void store(Shared& shared) const {
#pragma unroll
    for (int member = 0; member < GROUP; ++member)
#pragma unroll
      for (int i = 0; i < CHUNKS_EACH; ++i) {
        const int chunk = threadIdx.x + i * THREADS;
        if (chunk >= QUERY_CHUNKS) continue;
        uint4 codes = values[member][i][0];
        const float scale = QUANTIZE ? quantize(codes, values[member][i][0], values[member][i][QUANTIZE]) : 1;
        *(uint4*)(shared.queries[member] + swizzled(chunk / 8, chunk % 8)) = codes;
        if (chunk % 8 == 0) shared.gains[member][chunk / 8] = weights[member][i] * scale;
      }
  }
};

// A warp's keys on their way from memory. Lane l holds the place of every 32nd tile from the lth.
struct KeyStream {
  static constexpr bool FIXED_ROW = TILE_KEYS % PAGE_SIZE == 0;  // the warp's keys start at one row of every page

  const u32 lane = threadIdx.x % 32;
  Place window, next_window;
  u32 turn, stage;  // the stage in bytes
  u32 cached;       // a bit for each tile in the ring, the newest lowest
  u32 fixed_row, key_target, scale_target, key_reader, scale_reader;
  const u8* source;

  // `row` is the key whose scale this lane wants.
  INLINE KeyStream(const Arguments& a, Shared& shared, int row) {
    const Stage& first = shared.rings[threadIdx.x / 32][0];
    fixed_row = kept(FIXED_ROW ? warp_start() % PAGE_SIZE : 0);
    key_target = kept(shared_address(first.keys) + swizzled(lane / 8, lane % 8));
    scale_target = kept(shared_address(first.scales) + 16 * lane);
    key_reader = kept(shared_address(first.keys) + swizzled(lane % 16, lane / 16));
    scale_reader = kept(shared_address(first.scales + row));
    source = kept(a.index + fixed_row * DIM + 16 * lane);
  }

  INLINE void start(const Arguments& a, Place first_window) {
    window = next_window = first_window;
    turn = stage = cached = 0;
    fill(a);
  }

  // Call before each `fill` after the ring's first round. `fill` has no branches, so that it can run under a wgmma.
  INLINE void look_ahead(const Arguments& a, const Schedule& schedule) {
    if (turn % 16) return;
    if (turn % 32)
      next_window = find_entry(a, schedule, turn + 16 + lane).read();
    else
      window = next_window;
  }

  INLINE void fill(const Arguments& a) {
    const Place place = {__shfl_sync(ALL_LANES, window.page, turn),
                         FIXED_ROW ? fixed_row : __shfl_sync(ALL_LANES, window.row, turn)};
    const u8* keys = source + place.page * a.index_stride + (FIXED_ROW ? 0 : place.row * DIM);
    const bool wanted = place.is_cached(a);
#pragma unroll
    for (int i = 0; i < 4; ++i) copy_if(wanted, (key_target + stage ^ i % 2 * 64) + 512 * i, keys + 512 * i);
    copy_if(wanted && lane < 4, scale_target + stage, keys + place.keys_to_scales());
    commit_copies();
    cached = 2 * cached + wanted;
    stage = stage == (STAGES - 1) * sizeof(Stage) ? 0 : stage + sizeof(Stage);
    ++turn;
  }

  // The oldest tile, as wgmma's left operand, and one key's scale. Gives whether its page exists.
  INLINE bool take(u32 (&keys)[4][4], float& scale) const {
    wait_for_copies<STAGES - 1>();
    __syncwarp();
#pragma unroll
    for (int k = 0; k < 4; ++k) load_fragments(keys[k], key_reader + stage ^ 32 * k);
    asm volatile("ld.shared.f32 %0, [%1];" : "=f"(scale) : "r"(scale_reader + stage) : "memory");
    __syncwarp();
    return cached >> (STAGES - 1) & 1;
  }
};

using Products = float[COLUMNS / 8][4];

INLINE void start_products(Products& d, const u32 (&keys)[4][4], u64 query) {
  wgmma_begin(d);
#pragma unroll
  for (int k = 0; k < 4; ++k) {
#define OPERANDS "r"(keys[k][0]), "r"(keys[k][1]), "r"(keys[k][2]), "r"(keys[k][3]), "l"(query + 2 * k), "r"(k)
#if HEADS <= 32
    asm volatile(
        "{.reg .pred add; setp.ne.b32 add, %21, 0; wgmma.mma_async.sync.aligned.m64n32k32.f32.e4m3.e4m3 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19}, %20, add, 1, 1;}"
        : FRAGMENT(d, 0), FRAGMENT(d, 1), FRAGMENT(d, 2), FRAGMENT(d, 3)
        : OPERANDS
        : "memory");
#else
    asm volatile(
        "{.reg .pred add; setp.ne.b32 add, %37, 0; wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, "
        "%21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, add, 1, 1;}"
        : FRAGMENTS(d)
        : OPERANDS
        : "memory");
#endif
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

INLINE void await_products(Products& d) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(d);
}

// This thread's part of the scores of its two keys.
INLINE float2 weigh(const Products& d, const float2 (&gains)[COLUMNS / 8]) {
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < COLUMNS / 8; ++i)
#pragma unroll
    for (int j = 0; j < 4; ++j) sums[j] = fmaf(fmaxf(d[i][j], 0), j % 2 ? gains[i].y : gains[i].x, sums[j]);
  return {sums[0] + sums[1], sums[2] + sums[3]};
}

// Two lanes each hold a part of two sums. The upper lane gets the second sum, and the lower the first.
INLINE float exchange_sum(float first, float second, bool upper, int distance) {
  return (upper ? second : first) + __shfl_xor_sync(ALL_LANES, upper ? first : second, distance);
}

// The key whose score this lane ends up with.
INLINE int scored_row() { return threadIdx.x % 32 / 4 + threadIdx.x % 2 * 8; }

INLINE int tokens_of(const Unit& unit) { return WHOLE_GROUPS ? GROUP : unit.tokens; }

// Scores this warpgroup's tiles of a unit whose query is in shared memory, and moves `tile` up to `end` or past it.
INLINE void score_unit(const Arguments& a, const Shared& shared, const Schedule& schedule, KeyStream& stream,
                       int number, int& tile, int end) {
  const Unit unit = schedule.units[number];
  const int lane = threadIdx.x % 32, tokens = tokens_of(unit);
  const u64 queries = panel_descriptor(shared.queries);
  float2 gains[GROUP][COLUMNS / 8];
#pragma unroll
  for (int member = 0; member < GROUP; ++member)
#pragma unroll
    for (int i = 0; i < COLUMNS / 8; ++i) gains[member][i] = ((const float2*)shared.gains[member])[4 * i + lane % 4];
  // Half of each quad ends up with the scores of the even tokens, and half with those of the odd.
  const bool odd_key = lane & 1, odd_token = lane & 2;
  int position = (tile - unit.first_tile) * TILE_KEYS + warp_start() + scored_row();
  float* out = kept(a.out + (schedule.first_token(number) + odd_token) * a.out_stride);

  for (; tile < end; tile += WARPGROUPS, position += WARPGROUPS * TILE_KEYS) {
    u32 keys[4][4];
    float scale, sums[GROUP + 1] = {};
    Products products;
    stream.look_ahead(a, schedule);
    const bool cached = stream.take(keys, scale);
    start_products(products, keys, queries);
    stream.fill(a);
#pragma unroll
    for (int member = 0; member < GROUP; ++member) {
      if (member) {
        if (member >= tokens) break;
        start_products(products, keys, queries + member * QUERY_CHUNKS);
      }
      await_products(products);
      const float2 part = weigh(products, gains[member]);
      sums[member] = exchange_sum(part.x, part.y, odd_key, 1);
    }
#pragma unroll
    for (int member = 0; member < GROUP; member += 2) {
      const float sum = exchange_sum(sums[member], sums[member + 1], odd_token, 2);
      if (position < unit.length && member + odd_token < tokens)
        asm volatile("st.global.f32 [%0], %1;" ::"l"(out + member * a.out_stride + position),
                     "f"(cached ? sum * scale : minus_infinity()));
    }
  }
}

INLINE Query query_of(const Arguments& a, const Schedule& schedule, int unit) {
  return Query(a, schedule.first_token(unit), tokens_of(schedule.units[unit]));
}

// Makes the schedule, and brings in the first query and tile. If `guessing`, it starts before the previous kernel has
// ended, and gives false should that kernel then change the lengths or the table.
INLINE bool begin(const Arguments& a, Shared& shared, Schedule& schedule, KeyStream& stream, bool guessing) {
  const int lane = threadIdx.x % 32;
  schedule = Schedule(a, shared.schedule);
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
  const Query query = query_of(a, schedule, unit);
  stream.start(a, place);
  const bool changed = guessing && (entry.read().page != place.page | schedule.has_changed(a));
  query.store(shared);
  publish_to_async();
  return !__syncthreads_or(changed);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) scores(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *(Shared*)memory;
  Schedule schedule;
  KeyStream stream(a, shared, scored_row());

  // Whatever the lengths and the table hold, they lead only to addresses inside the tensors. So a decode batch guesses
  // that they are final. A ragged one cannot, since its token map is used unchecked.
  if (a.requests) follow_previous_kernel();
  if (a.requests || !begin(a, shared, schedule, stream, true)) {
    wait_for_copies<0>();
    begin(a, shared, schedule, stream, false);
  }
  if (schedule.is_empty()) return;
  // Only now: publishing waits for the copies in flight, and more of them would hold up the first tile.
#pragma unroll
  for (int stage = 1; stage < STAGES; ++stage) stream.fill(a);

  int unit = schedule.unit_of(schedule.first_tile);
  for (int tile = schedule.first_tile + __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);;) {
    const int end = schedule.units[unit].first_tile + tiles_of(schedule.units[unit].length);
    const int next = end < schedule.end_tile ? schedule.unit_of(end) : -1;
    if (next >= 0) prefetch_query(a, schedule, next);
    score_unit(a, shared, schedule, stream, unit, tile, min(end, schedule.end_tile));
    if (next < 0) return;
    unit = next;
    const Query query = query_of(a, schedule, unit);
    __syncthreads();
    query.store(shared);
    publish_to_async();
    __syncthreads();
  }
}
