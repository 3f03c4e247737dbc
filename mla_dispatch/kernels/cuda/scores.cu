// The lightning indexer on SM90, over a paged FP8 cache.
//
// A unit is up to GROUP consecutive tokens of one request, which share each tile of 64 keys. The blocks split the
// tiles of THREADS units evenly, by their real lengths. A block's warpgroups take its tiles in turn. Each warp copies
// its own 16 keys of a tile through its own ring, which stays full across units, so only a new query needs a barrier.
//
// Defined by the build: HEADS, PAGE_SIZE, QUANTIZE (the query is bf16), GROUP, WHOLE_GROUPS (every request has a
// multiple of GROUP tokens), WARPGROUPS, STAGES.
#include "wgmma.cuh"

constexpr int THREADS = 128 * WARPGROUPS, WARPS = THREADS / 32;
constexpr int DIM = 128, TILE_KEYS = 64, WARP_KEYS = 16;
constexpr int COLUMNS = HEADS <= 32 ? 32 : 64;  // heads, padded
constexpr int QUERY_CHUNKS = COLUMNS * DIM / 16, CHUNKS_EACH = (QUERY_CHUNKS + THREADS - 1) / THREADS;
constexpr int MOST_EXTRA_TILES = 3;  // that a block takes on so as to stay within one unit
static_assert(HEADS <= 64 && PAGE_SIZE % WARP_KEYS == 0);

struct Arguments {
  const u8 *index, *q;
  const float* weights;
  float* out;
  const int *table, *seq_lens, *requests, *later;  // the last two are null in a decode batch
  i64 index_stride, out_stride, table_stride, page_step, length_step;
  int num_pages, tokens, next_n, width, blocks;
};

struct alignas(16) Unit {
  int request, tokens, length, first_tile;
};

// A warp's part of one tile.
struct alignas(128) Stage {
  u8 keys[WARP_KEYS * DIM];
  float scales[WARP_KEYS];
};

struct Shared {
  u8 queries[GROUP][COLUMNS * DIM];
  float gains[GROUP][COLUMNS];
  Stage rings[WARPS][STAGES];
  Unit units[THREADS];
  int4 claim;  // this block's first tile, the one after its last, and their unit
  int warp_tiles[WARPS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Never through the read-only path, which may not see what the overlapping kernel before this one wrote.
INLINE int load_fresh(const int* source) {
  int value;
  asm volatile("ld.global.cg.s32 %0, [%1];" : "=r"(value) : "l"(source) : "memory");
  return value;
}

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

INLINE int tiles_of(int length) { return (u32)(length + TILE_KEYS - 1) / TILE_KEYS; }

// Groups are counted from a request's end, so only its first may be short. A token that starts none has length 0.
INLINE Unit describe_unit(const Arguments& a, int number) {
  int request = number, tokens = GROUP, later = 0;
  if (WHOLE_GROUPS) {
    if (number * GROUP >= a.tokens) return {};
    if (a.next_n > GROUP) {
      request = (u32)number * GROUP / a.next_n;
      later = (request + 1) * a.next_n - (number + 1) * GROUP;
    }
  } else {
    if (number >= a.tokens) return {};
    request = a.requests ? a.requests[number] : number / a.next_n;
    later = a.requests ? a.later[number] : a.next_n - 1 - number % a.next_n;
    bool opens_request = number == 0 || (a.requests ? a.requests[number - 1] != request : later == a.next_n - 1);
    if (!opens_request && later % GROUP != GROUP - 1) return {};
    tokens = min(later % GROUP + 1, a.tokens - number);
    later -= tokens - 1;
  }
  return {request, tokens, min(max(load_fresh(a.seq_lens + request * a.length_step), later) - later, a.width)};
}

// One block's even share of a run of tiles: its first, and the one after its last.
INLINE int2 split(int first_tile, u32 tiles, int block, u32 blocks) {
  const int share = tiles / blocks, extra = tiles % blocks, first = first_tile + block * share + min(block, extra);
  return {first, first + share + (block < extra)};
}

// This block's tiles, and where each lies.
struct Schedule {
  const Unit* units;
  int first_unit, first_tile, end_tile;
  int lowest_unit = 0, unit_count;  // those that the tiles may be in

  INLINE Schedule(const Arguments& a, Shared& shared) : units(shared.units) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, block = blockIdx.x % a.blocks;
    first_unit = blockIdx.x / a.blocks * THREADS;
    unit_count = min(THREADS, (WHOLE_GROUPS ? a.tokens / GROUP : a.tokens) - first_unit);
    Unit unit = describe_unit(a, first_unit + threadIdx.x);
    const int end = warp_prefix_sum(tiles_of(unit.length));
    if (lane == 31) shared.warp_tiles[warp] = end;
    __syncthreads();
    int of_warp = lane < WARPS ? shared.warp_tiles[lane] : 0;
    unit.first_tile = end - tiles_of(unit.length) + __reduce_add_sync(ALL_LANES, lane < warp ? of_warp : 0);
    shared.units[threadIdx.x] = unit;
    const int total = __reduce_add_sync(ALL_LANES, of_warp), spare = a.blocks - unit_count;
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
        const int2 own = split(unit.first_tile, tiles, block - first, after - first);
        shared.claim = {own.x, own.y, (int)threadIdx.x};
      }
    }
    __syncthreads();
    if (by_unit) first_tile = shared.claim.x, end_tile = shared.claim.y, lowest_unit = shared.claim.z, unit_count = 1;
  }

  // The last unit that starts at or before the tile, which is never an empty one.
  INLINE int unit_of(int tile) const {
    int low = lowest_unit;
    for (int count = unit_count; count > 1; count -= count / 2)
      if (units[low + count / 2].first_tile <= tile) low += count / 2;
    return low;
  }

  INLINE i64 first_token(int unit) const { return (i64)(first_unit + unit) * (WHOLE_GROUPS ? GROUP : 1); }
};

// Where in a tile this warp's keys start.
INLINE u32 warp_start() { return threadIdx.x / 32 % 4 * WARP_KEYS; }

// Where a warp's 16 keys of one tile are.
struct Place {
  u32 page, row;

  INLINE bool is_cached(const Arguments& a) const { return page < a.num_pages; }
  INLINE u32 keys_to_scales() const { return PAGE_SIZE * DIM - row * (DIM - 4); }
};

// Of the `turn`th tile that this warp takes.
INLINE Place find_place(const Arguments& a, const Schedule& schedule, int turn) {
  const int tile = schedule.first_tile + threadIdx.x / 128 + turn * WARPGROUPS;
  Place place = {~0u, 0};
  if (tile < schedule.end_tile) {
    const Unit unit = schedule.units[schedule.unit_of(tile)];
    const u32 position = (tile - unit.first_tile) * TILE_KEYS + warp_start();
    place.row = position % PAGE_SIZE;
    if (position < unit.length)
      place.page = load_fresh(a.table + unit.request * a.table_stride + position / PAGE_SIZE * a.page_step);
  }
  return place;
}

INLINE void prefetch_query(const Arguments& a, const Schedule& schedule, int unit) {
  constexpr int TOKEN_BYTES = HEADS * DIM * (QUANTIZE ? 2 : 1);
  const i64 token = schedule.first_token(unit);
  const int tokens = schedule.units[unit].tokens;
  for (int at = 128 * threadIdx.x; at < tokens * TOKEN_BYTES; at += 128 * THREADS)
    prefetch(a.q + token * TOKEN_BYTES + at);
  if (8 * threadIdx.x < tokens * HEADS) prefetch(a.weights + token * HEADS + 8 * threadIdx.x);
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
  u32 turn = 0, stage = 0;  // the stage in bytes
  u32 cached = 0;           // a bit for each tile in the ring, the newest lowest
  u32 fixed_row, key_target, scale_target, key_reader, scale_reader;
  const u8* source;

  // `row` is the key whose scale this lane wants.
  INLINE KeyStream(const Arguments& a, const Schedule& schedule, Shared& shared, int row) {
    next_window = find_place(a, schedule, lane);
    const Stage& first = shared.rings[threadIdx.x / 32][0];
    fixed_row = kept(FIXED_ROW ? warp_start() % PAGE_SIZE : 0);
    key_target = kept(shared_address(first.keys) + swizzled(lane / 8, lane % 8));
    scale_target = kept(shared_address(first.scales) + 16 * lane);
    key_reader = kept(shared_address(first.keys) + swizzled(lane % 16, lane / 16));
    scale_reader = kept(shared_address(first.scales + row));
    source = kept(a.index + fixed_row * DIM + 16 * lane);
  }

  // Call before each `fill`, which is kept free of branches so that it can run under a wgmma.
  INLINE void look_ahead(const Arguments& a, const Schedule& schedule) {
    if (turn % 16) return;
    if (turn % 32)
      next_window = find_place(a, schedule, turn + 16 + lane);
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

extern "C" __global__ void __launch_bounds__(THREADS, 1) scores(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *(Shared*)memory;
  const int lane = threadIdx.x % 32;
  const int row = lane / 4 + lane % 2 * 8;  // the key whose score this lane ends up with

  follow_previous_kernel();
  const Schedule schedule(a, shared);
  if (schedule.first_tile == schedule.end_tile) return;
  KeyStream stream(a, schedule, shared, row);
  const u64 queries = panel_descriptor(shared.queries);

  int tile = schedule.first_tile + __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);
  for (int start = schedule.first_tile; start < schedule.end_tile;) {
    const int number = schedule.unit_of(start);
    const Unit unit = shared.units[number];
    const int tokens = WHOLE_GROUPS ? GROUP : unit.tokens;
    const int end = min(unit.first_tile + tiles_of(unit.length), schedule.end_tile);
    const Query query(a, schedule.first_token(number), tokens);
    __syncthreads();
    if (start == schedule.first_tile) {
      stream.look_ahead(a, schedule);
      stream.fill(a);
    }
    query.store(shared);
    publish_to_async();
    __syncthreads();
    // Only now: publishing waits for the copies in flight, and more of them would hold up the first tile.
    if (start == schedule.first_tile) {
#pragma unroll
      for (int stage = 1; stage < STAGES; ++stage) stream.fill(a);
    }
    if (end < schedule.end_tile) prefetch_query(a, schedule, schedule.unit_of(end));

    float2 gains[GROUP][COLUMNS / 8];
#pragma unroll
    for (int member = 0; member < GROUP; ++member)
#pragma unroll
      for (int i = 0; i < COLUMNS / 8; ++i) gains[member][i] = ((const float2*)shared.gains[member])[4 * i + lane % 4];
    // Half of each quad ends up with the scores of the even tokens, and half with those of the odd.
    const bool odd_key = lane & 1, odd_token = lane & 2;
    int position = (tile - unit.first_tile) * TILE_KEYS + warp_start() + row;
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
    start = end;
  }
}
