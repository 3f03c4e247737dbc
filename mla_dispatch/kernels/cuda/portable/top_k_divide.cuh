// Divides a block's scores into sure winners, sure losers, and the few ties that share a bin with the last pick.
#pragma once
#include "portable/top_k_load.cuh"

constexpr int FEW_TIES = 192;      // ranking them takes less time than another histogram
constexpr int MANY_WINNERS = 48;   // in a chunk; with more, trying every score beats a loop over the winners
constexpr u32 UNLISTED = 1 << 24;  // counted by a block whose list overflowed, so that its whole team knows

INLINE void add_tie(Shared& shared, u64 tie) {
  const u32 place = take_number(&shared.tied);
  if (place < MOST_TIES) shared.ties[place] = tie;
}

// The bins of one warp's chunk of the contents. What does not count is put in the last, where no cut is accepted.
struct Marks {
  int chunk, first;
  alignas(16) float marks[HELD];

  INLINE Marks() : chunk(warp_number() * CHUNK), first(chunk + threadIdx.x % 32 * 4) {}

  INLINE void blank_unused(Shared& shared, const Contents& contents) const {
    if (chunk >= contents.begin && chunk + CHUNK <= contents.end) return;
    const int lane = threadIdx.x % 32;
    __syncwarp();
    if (chunk + lane < contents.begin) shared.scores[chunk + lane] = minus_infinity();
#pragma unroll
    for (int i = 0; i < CHUNK; i += 32)
      if (chunk + lane + i >= contents.end) shared.scores[chunk + lane + i] = minus_infinity();
    __syncwarp();
  }

  INLINE void count(Shared& shared, const Contents& contents) {
#pragma unroll
    for (int i = 0; i < QUADS; ++i) ((float4*)marks)[i] = *(const float4*)(shared.scores + first + 128 * i);
#pragma unroll
    for (float& mark : marks) Ramp::count(shared.histogram, mark = contents.ramp.mark(mark));
  }

  INLINE void divide(Shared& shared, const Contents& contents, u32 bin) const {
    const float cut = __uint_as_float(__float_as_uint(Ramp::ROUNDER) + bin);
    u32 winners = mask_below(marks, cut), ties = mask_below(marks, cut + 1) ^ winners;
    const Reserved reserved = reserve(&shared.won, __popc(winners));
    u32* place = shared.winners + reserved.own;
    if (reserved.of_warp > MANY_WINNERS) {
      alignas(16) u32 keys[HELD];
      if (contents.filtered) {
#pragma unroll
        for (int i = 0; i < QUADS; ++i) ((uint4*)keys)[i] = *(const uint4*)(shared.keys + first + 128 * i);
      } else {
#pragma unroll
        for (int i = 0; i < HELD; ++i) keys[i] = contents.first_key + first + held_offset(i);
      }
      u32 target = shared_address(place);
#pragma unroll
      for (int i = 0; i < HELD; ++i) append_if(winners & 1 << i, target, keys[i]);
    } else {
#pragma unroll 1
      while (winners) *place++ = contents.key(shared, first + take_held(winners));
    }
#pragma unroll 1
    while (ties) {
      const int index = first + take_held(ties);
      add_tie(shared, candidate(shared.scores[index], contents.key(shared, index)));
    }
  }
};

// For scores that no ramp separates: a radix select over the row, eight bits a pass. The row may change meanwhile, so
// no count is trusted. Gives the number of sure winners.
INLINE u32 divide_by_digits(const Scores& scores, Shared& shared, Team team) {
  constexpr int AT_ONCE = 8;
  const auto for_each = [&](auto visit) {
    const int step = THREADS * team.blocks;
#pragma unroll 1
    for (int base = FIRST + team.rank * THREADS + threadIdx.x; base < scores.end; base += AT_ONCE * step) {
      float values[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) values[i] = __ldcg(scores.row + min(base + i * step, scores.end - 1));
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i)
        if (base + i * step < scores.end) visit(candidate(values[i], base + i * step));
    }
    __syncwarp();
  };
  u32 above = 0;
  u64 digits = 0;  // of the last pick, from `shift` up
  int shift = 64;
#pragma unroll 1
  for (bool many = true; many && shift;) {
    shift -= 8;
    clear_histogram(shared.histogram, team);
    for_each([&](u64 value) {
      if (value >> shift >> 8 == digits) count_in_shared(shared_address(shared.histogram + (~value >> shift & 255)));
    });
    const Cut cut = find_cut(shared, shared.histogram, PICKS - above, team);
    above += cut.above, digits = digits << 8 | ~cut.bin & 255, many = __any_sync(ALL_LANES, cut.within > FEW_TIES);
  }
  for_each([&](u64 value) {
    if (value >> shift == digits) add_tie(shared, value);
    if (value >> shift > digits) shared.winners[min(take_number(&shared.won), PICKS)] = key_of(value);
  });
  return above;
}

// Fills this block's winners and ties, and gives the number of the team's sure winners.
INLINE u32 divide(const Scores& scores, Contents contents, Shared& shared, Team team) {
  const bool overflowed = contents.filtered && contents.end > CAPACITY;
  if (overflowed && threadIdx.x == 0) shared.histogram[0] = UNLISTED;
  Marks marks;
  const bool has_chunk = __any_sync(ALL_LANES, marks.chunk < contents.end && !overflowed);
  if (has_chunk) marks.blank_unused(shared, contents);
#pragma unroll 1
  for (int tried = 1;; ++tried) {
    if (has_chunk) marks.count(shared, contents);
    const Cut cut = find_cut(shared, shared.histogram, PICKS, team);
    if (__any_sync(ALL_LANES, cut.bin < BINS - 1 && cut.within <= (tried == 1 ? FEW_TIES : MOST_TIES))) {
      if (has_chunk) marks.divide(shared, contents, cut.bin);
      return cut.above;
    }
    if (__any_sync(ALL_LANES, cut.within >= UNLISTED || tried == MOST_RAMPS)) break;
    contents.ramp = contents.ramp.around(cut.bin);
    clear_histogram(shared.histogram, team);
  }
  return divide_by_digits(scores, shared, team);
}

// The first block of a team takes over the ties of the others.
INLINE void gather_ties(Shared& shared, Team team) {
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int rank = warp_number() + 1; rank < team.blocks; rank += WARPS) {
    const u64* ties = of_peer(shared.ties, rank);
    const u64 first = ties[lane];
    const int count = min(*of_peer(&shared.tied, rank), MOST_TIES);
    const u32 start = __shfl_sync(ALL_LANES, add_once(&shared.tied, count), 0);
#pragma unroll 1
    for (int i = lane; i < count && start + i < MOST_TIES; i += 32) shared.ties[start + i] = i < 32 ? first : ties[i];
  }
  __syncthreads();
}

// Puts the `wanted` best ties after the first `won` winners. Eight lanes rank a tie, and unused places hold 0.
INLINE void settle_ties(Shared& shared, u32 won, u32 wanted) {
  constexpr int LANES = 8;
  const int tied = __shfl_sync(ALL_LANES, min(shared.tied, MOST_TIES), 0);
#pragma unroll 1
  for (int first = warp_number() * (32 / LANES); first < tied; first += THREADS / LANES) {
    const int number = first + threadIdx.x % 32 / LANES;
    const u64 tie = shared.ties[number];
    u32 better = 0;
#pragma unroll 1
    for (int base = 0; base < tied; base += 4 * LANES)
#pragma unroll
      for (int i = 0; i < 4; ++i) better += shared.ties[base + LANES * i + threadIdx.x % LANES] > tie;
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) better += __shfl_xor_sync(ALL_LANES, better, distance);
    if (number < tied && better < wanted && threadIdx.x % LANES == 0) shared.winners[won + better] = key_of(tie);
  }
  __syncthreads();
}
