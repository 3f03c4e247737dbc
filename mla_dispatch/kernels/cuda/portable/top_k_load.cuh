// Brings a row's scores to shared memory: all of them if its team can hold them, and else those above a floor.
#pragma once
#include "portable/top_k_histogram.cuh"

constexpr int MOST_SAMPLE_STRIDE = 256;
constexpr int AHEAD = 2;                // chunks that a warp asks L2 for
constexpr float LARGEST_PLAIN = 1e20f;  // a score beyond it is taken for a mask, and does not stretch a ramp
constexpr float LOWEST_FLOOR = -0x1.fffffep127f;

// The keys from FIRST up to `end` are those that the scores decide among.
struct Scores {
  const float* row;
  int end;

  INLINE Scores(const Arguments& a, const Row& of)
      : row(a.scores + of.token * a.score_stride), end(of.keys(a) - LAST) {}

  // The last key up to FIRST whose score is aligned for a vector. It may be negative.
  INLINE int origin() const { return FIRST - (int)((u64)(row + FIRST) / 4 % 4); }

  // From one of many stretches of `stride` keys, at a place that no period in the scores will match.
  INLINE float sample(u32 stretch, float stride) const {
    const float place = __uint_as_float(stretch * stretch * 0x9e3779b1u >> 9 | 0x3f800000) + ((int)stretch - 1);
    return __ldcg(row + min(FIRST + (int)(place * stride), end - 1));
  }
};

// Of `shared.scores`, those from `begin` up to `end` count.
struct Contents {
  int begin, end;
  int first_key;  // of scores[0]
  bool filtered;  // then `shared.keys` has the keys
  Ramp ramp;

  INLINE u32 key(const Shared& shared, int index) const { return filtered ? shared.keys[index] : first_key + index; }
};

// In the order of `ordered`: the largest of `high` and the least of `low` in a warp, among plain scores.
INLINE uint2 warp_extremes(float high, float low) {
  return {__reduce_max_sync(ALL_LANES, fabsf(high) < LARGEST_PLAIN ? ordered(high) : 0),
          __reduce_min_sync(ALL_LANES, fabsf(low) < LARGEST_PLAIN ? ordered(low) : ~0u)};
}

INLINE float2 as_scores(uint2 extremes) {
  return {extremes.x ? unordered(extremes.x) : 0, ~extremes.y ? unordered(extremes.y) : 0};
}

// Starts to copy the CAPACITY scores from `first_key` on. Each thread copies those that it will hold.
INLINE void copy_scores(const Scores& scores, int first_key, Shared& shared) {
  const int chunk = warp_number() * CHUNK, index = chunk + threadIdx.x % 32 * 4, length = scores.end - first_key;
  const u32 target = shared_address(shared.scores + index);
  const float* source = scores.row + first_key + index;
  if (chunk + CHUNK <= length) {
#pragma unroll
    for (int i = 0; i < QUADS; ++i) copy_or_zero(target + 512 * i, source + 128 * i, true);
  } else {
#pragma unroll 1
    for (int at = 0; index + at < length && at < CHUNK; at += 128)
      copy_part(target + 4 * at, source + at, 4 * min(length - index - at, 4));
  }
}

// For a row that is held whole, from one warp's sample. A wrong guess costs another histogram.
struct Glance {
  float values[4];

  INLINE Glance(const Scores& scores) {
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = scores.sample(32 * i + threadIdx.x, (scores.end - FIRST) * (1.0f / 128));
  }

  INLINE Ramp ramp(const Scores& scores) const {
    const int length = scores.end - FIRST;
    const bool dense = length < 7 * PICKS / 2;  // else some lane all but surely has no pick among its four
    const float high = fmaxf(fmaxf(values[0], values[1]), fmaxf(values[2], values[3]));
    const float low = dense ? fminf(fminf(values[0], values[1]), fminf(values[2], values[3])) : high;
    const float2 range = as_scores(warp_extremes(high, low));
    const float span = range.x - range.y;
    const float beyond = length > 128 * PICKS ? 1.2f : length > 12 * PICKS ? 0.6f : 0.01f;
    return {range.x + beyond * span, range.y - (length < 5 * PICKS / 4 ? 0.5f : 0.01f) * span};
  }
};

INLINE bool is_held_whole(const Scores& scores, Team team) {
  return scores.end - scores.origin() <= team.holders() * CAPACITY;
}

// Each block takes the next CAPACITY scores. A barrier must follow.
INLINE void begin_whole(const Arguments& a, const Row& row, Shared& shared, Team team) {
  const Scores scores(a, row);
  const auto start_copies = [&] {
    copy_scores(scores, scores.origin() + team.rank * CAPACITY, shared);
    stage_pages(a, row, shared);
    commit_copies();
  };
  if (warp_number() == 0) {
    const Glance glance(scores);
    start_copies();
    const Ramp ramp = glance.ramp(scores);
    if (threadIdx.x == 0) shared.ramp = ramp;
  } else {
    start_copies();
  }
}

// A floor that the picks all but surely clear, and a ramp for the scores above it.
struct Estimate {
  float floor;
  Ramp ramp;
};

// Every block of a team takes the same one. A thread keeps only its best score, which can only lower the floor.
struct Sample {
  int each;
  float stride, best;

  INLINE Sample(const Scores& scores, Team team) {
    const float per_thread = (scores.end - FIRST) * (1.0f / THREADS);
    each = __float2int_ru(per_thread * fast_reciprocal(min(SAMPLE_STRIDE * team.holders(), MOST_SAMPLE_STRIDE)));
    stride = per_thread * fast_reciprocal(each);
    best = scores.sample(threadIdx.x, stride);
  }

  INLINE void take_rest(const Scores& scores) {
#pragma unroll 1
    for (int turn = 1; turn < each; turn += 3) {
      float more[3];
#pragma unroll
      for (int i = 0; i < 3; ++i) more[i] = scores.sample(min(turn + i, each - 1) * THREADS + threadIdx.x, stride);
      best = fmaxf(fmaxf(best, more[0]), fmaxf(more[1], more[2]));
    }
  }

  INLINE Estimate estimate(const Scores& scores, Shared& shared) const {
    // The sample has `expected` picks, and `wanted` or more in one row of 100,000.
    const float expected = PICKS * fast_reciprocal(stride);
    const u32 wanted = expected + 4.2f * fast_sqrt(expected * (1 - PICKS * fast_reciprocal(scores.end - FIRST))) + 4.5f;
    uint2 extremes = warp_extremes(best, best);
    if (threadIdx.x % 32 == 0) shared.of_warp[threadIdx.x / 32] = extremes;
    __syncthreads();
    extremes = shared.of_warp[threadIdx.x % WARPS];
    const float2 range =
        as_scores({__reduce_max_sync(ALL_LANES, extremes.x), __reduce_min_sync(ALL_LANES, extremes.y)});
    Ramp ramp(range.x, range.y);
    Cut cut;
#pragma unroll 1
    for (int tried = 1;; ++tried) {
      Ramp::count(shared.sample_histogram, ramp.mark(best));
      cut = find_cut(shared, shared.sample_histogram, wanted, {0, 1});
      if (!__any_sync(ALL_LANES, cut.bin < BINS - 1 && cut.within > wanted / 4 + 4 && tried < MOST_RAMPS)) break;
      ramp = ramp.around(cut.bin);
      clear_histogram(shared.sample_histogram, {0, 1});
    }
    const bool found = cut.bin < BINS - 1;
    const float bottom = found ? ramp.score_at(cut.bin + 0.7f) : range.y, span = range.x - bottom;
    // A sample with few picks may have none. The floor is never 0, since -0 would count as below it.
    return {found ? bottom - 1e-37f : LOWEST_FLOOR,
            Ramp(expected < 7 ? range.x + span : range.x, bottom - 0.01f * span)};
  }
};

// A lane's aligned quads of scores. The warps of a team take chunks in turn.
struct Stream {
  const float* row;
  int chunk, end, step;  // in keys
  int leftover;          // a key outside the whole quads, for a few threads; else -1

  INLINE Stream(const Scores& scores, Team team) : row(scores.row), step(CAPACITY * team.blocks) {
    const int begin = scores.origin() == FIRST ? FIRST : scores.origin() + 4, head = begin - FIRST;
    chunk = begin + (warp_number() * team.blocks + team.rank) * CHUNK, end = begin + (scores.end - begin & ~3);
    leftover = (int)threadIdx.x + (threadIdx.x < head ? FIRST : end - head);
    if (team.rank || leftover >= scores.end) leftover = -1;
  }

  INLINE int key() const { return chunk + threadIdx.x % 32 * 4; }

  INLINE void load(float (&values)[HELD]) const {
    const float none = minus_infinity();
    float4* quads = (float4*)values;
    const float4* source = (const float4*)(row + key());
    if (chunk + CHUNK <= end) {
#pragma unroll
      for (int i = 0; i < QUADS; ++i) quads[i] = __ldcg(source + 32 * i);
    } else {
#pragma unroll
      for (int i = 0; i < QUADS; ++i)
        quads[i] = key() + 128 * i < end ? __ldcg(source + 32 * i) : float4{none, none, none, none};
    }
  }

  // Asks L2 for the warp's chunk that is `turns` ahead.
  INLINE void prefetch_chunk(int turns) const {
    const int first = chunk + turns * step + threadIdx.x % 32 * HELD;
    if (first < end) prefetch(row + first);
  }

  // A full list takes no more, but goes on counting.
  INLINE void list(Shared& shared, const float (&values)[HELD], float floor) const {
    const u32 kept = ~mask_below(values, floor) & (1 << HELD) - 1;
    const Reserved place = reserve(&shared.listed, __popc(kept));
    if (__any_sync(ALL_LANES, place.end > CAPACITY)) return;
    u32 target = shared_address(shared.scores + place.own);
#pragma unroll
    for (int i = 0; i < HELD; ++i)
      append_if<sizeof(shared.scores)>(kept & 1 << i, target, values[i], key() + held_offset(i));
  }
};

INLINE Contents load_filtered(const Arguments& a, const Row& row, const Scores& scores, Shared& shared, Team team) {
  Sample sample(scores, team);
  Stream stream(scores, team);
  alignas(16) float values[HELD];
  stream.load(values);
  const float leftover = stream.leftover >= 0 ? __ldcg(scores.row + stream.leftover) : minus_infinity();
  sample.take_rest(scores);
#pragma unroll
  for (int turns = 1; turns <= AHEAD; ++turns) stream.prefetch_chunk(turns);
  stage_pages(a, row, shared);
  const Estimate estimate = sample.estimate(scores, shared);

  if (!(leftover < estimate.floor)) {
    const u32 place = take_number(&shared.listed);
    if (place < CAPACITY) shared.scores[place] = leftover, shared.keys[place] = stream.leftover;
  }
#pragma unroll 1
  while (true) {
    stream.list(shared, values, estimate.floor);
    stream.chunk += stream.step;
    if (stream.chunk >= stream.end) break;
    stream.load(values);
    stream.prefetch_chunk(AHEAD);
  }
  commit_copies();
  wait_for_copies<0>();
  __syncthreads();
  return {0, (int)shared.listed, 0, true, estimate.ramp};
}

// `shared` must have been reset. `begun` says that begin_whole and its barrier are done.
INLINE Contents load(const Arguments& a, const Row& row, Shared& shared, Team team, bool begun) {
  const Scores scores(a, row);
  if (!is_held_whole(scores, team)) return load_filtered(a, row, scores, shared, team);
  if (!begun) {
    begin_whole(a, row, shared, team);
    __syncthreads();
  }
  const int first_key = scores.origin() + team.rank * CAPACITY;
  const Ramp ramp = shared.ramp;
  wait_for_copies<0>();
  return {FIRST - first_key, scores.end - first_key, first_key, false, ramp};
}
