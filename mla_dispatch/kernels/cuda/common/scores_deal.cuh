// The schedule of a small batch, whose time is mostly its start: each unit gets whole blocks, which take its tiles in
// turn. Every warp works that out for itself, with no barrier before its first keys are on their way.
#pragma once
#include "common/scores_schedule.cuh"

constexpr int DEALT_EACH = 2;  // units that a lane looks at
// How much more than an even share a block may get. Single tokens wait for memory, which the other blocks keep busy.
constexpr float MOST_LOAD = GROUP == 1 ? 1.125f : 1, MOST_EXTRA_TILES = 3;

INLINE bool can_deal(const Arguments& a) { return a.tokens <= min(32 * DEALT_EACH, a.blocks) * UNIT_STEP; }

// Memory idles while the blocks work out their shares. So a few warps of each ask L2 for one of the first pages of a
// decode batch's requests, whoever will take it.
struct Warming {
  u32 column, page = ~0u;
  int length = 0;

  INLINE Warming(const Arguments& a, bool wanted) {
    const u32 warp = threadIdx.x / 32, number = warp * gridDim.x + blockIdx.x;
    if (SM < 90 || !wanted || warp >= a.warmed_pages || threadIdx.x % 32) return;
    column = number / a.num_requests;
    const u32 request = number - column * a.num_requests;
    if (column * PAGE_KEYS >= a.width) return;
    page = __ldcg(a.table + request * a.table_stride + column * a.page_step);
    length = __ldcg(a.seq_lens + request * a.length_step);
  }

  INLINE void prefetch_page(const Arguments& a) const {
    const int keys = keys_seen(max(length, 0));
    if (page < a.num_pages && column * PAGE_KEYS < keys && keys >= a.least_keys)
      prefetch_span(a.index + page * a.index_stride, PAGE_KEYS * (DIM + 4));
  }
};

struct Deal {
  Opening openings[DEALT_EACH];
  Hand hand;
  Entry entry;  // of the tile whose turn is this lane's number
  Place place;

  INLINE Deal(const Arguments& a) {
    // A lone request has all the blocks whatever its length, so its table is read without waiting for that.
    const bool lone = WHOLE_GROUPS && a.tokens == GROUP;
    if (lone) hand = {{0, GROUP, a.width}, 0, (int)blockIdx.x, a.blocks}, read_place(a);
    read_openings(a, DEALT_EACH * (threadIdx.x % 32), 1, openings);
    Warming(a, !lone).prefetch_page(a);
    if (lone) {
      hand.unit.length = __shfl_sync(ALL_LANES, openings[0].unit(a).length, 0);
      if (position() >= hand.unit.length) entry.page = nullptr, place.page = ~0u;
    } else {
      share_out(a);
      read_place(a);
    }
  }

  INLINE u32 position() const {
    return (hand.part + hand.parts * (threadIdx.x / 128 + threadIdx.x % 32 * WARPGROUPS)) * TILE_KEYS + warp_start();
  }

  INLINE void read_place(const Arguments& a) { entry = entry_at(a, hand.unit, position()), place = entry.read(); }

  // A unit with tiles gets one block, and its share of the spare ones.
  INLINE void share_out(const Arguments& a) {
    Unit own[DEALT_EACH];
    int tiles[DEALT_EACH], parts[DEALT_EACH], total = 0, busy = 0, taken = 0;
    bool fair = true;
#pragma unroll
    for (int i = 0; i < DEALT_EACH; ++i) {
      own[i] = openings[i].unit(a), tiles[i] = tiles_of(own[i].length);
      total += tiles[i], busy += tiles[i] > 0;
    }
    total = __reduce_add_sync(ALL_LANES, total), busy = __reduce_add_sync(ALL_LANES, busy);
    const float per_tile = __fdividef(a.blocks - busy, max(total, 1));
    const float most_tiles = fmaf(total, __fdividef(MOST_LOAD, a.blocks), MOST_EXTRA_TILES);
#pragma unroll
    for (int i = 0; i < DEALT_EACH; ++i) {
      taken += parts[i] = (tiles[i] > 0) + (int)(tiles[i] * per_tile);
      fair &= tiles[i] <= parts[i] * most_tiles;
    }

    int part = blockIdx.x - (warp_prefix_sum(taken) - taken);
    const u32 owners = __ballot_sync(ALL_LANES, (u32)part < taken), owner = 31 - __clz(owners);
#pragma unroll
    for (int i = 0; i < DEALT_EACH; part -= parts[i++])
      if (i == 0 || part >= 0) hand = {own[i], i, part, parts[i]};
    const auto of_owner = [&](int value) { return __shfl_sync(ALL_LANES, value, owner); };
    hand = {
        {of_owner(hand.unit.request), WHOLE_GROUPS ? GROUP : of_owner(hand.unit.tokens), of_owner(hand.unit.length)},
        (int)owner * DEALT_EACH + of_owner(hand.number),
        of_owner(hand.part),
        of_owner(hand.parts)};
    if (!owners) hand = {{}, 0, 0, 1};
    if (!__all_sync(ALL_LANES, fair)) hand = {};
  }

  INLINE bool has_tiles() const { return hand.part * TILE_KEYS < hand.unit.length; }

  // Reads this thread's lengths and page a second time.
  INLINE bool has_changed(const Arguments& a) const {
    bool changed = entry.read().page != place.page;
#pragma unroll
    for (const Opening& opening : openings) {
      Opening fresh = opening;
      fresh.read(a);
      changed |= fresh.length != opening.length | fresh.most_seen != opening.most_seen;
    }
    return changed;
  }
};
