// What the warpgroups of attend_wide.cu share.
#pragma once
#include "sm90/wide_walk.cuh"

// A tile is filled and emptied by sides. Each has four panels of the value, and the left any RoPE panel beyond them.
constexpr int LEFT = 0, RIGHT = 1, SIDE_PANELS = 4;

struct StageState {
  Mbarrier filled[2], emptied[2];
  u64 valid;  // bit k: key k is in the cache
  int last;   // whether the tile is its share's last
};

// What a thread of the leader tells the follower's thread of the same number about a tile.
struct alignas(16) Handover {
  float factors[2];  // for what was summed before
  int has_keys, last;
};

// The same, with a share's last tile.
struct alignas(16) Conclusion {
  float norms[2], lse_log2[2];
};

struct Shared {
  u8 query[PANELS][PANEL_BYTES];
  u8 tiles[STAGES][PANELS][PANEL_BYTES];
  u8 weights[PANEL_BYTES];  // this and the next two pass from the leader to the follower
  Handover handovers[32];   // by quad
  Conclusion conclusions[32];
  StageState states[STAGES];
  Trimmer<1> trimmer;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch gives too little shared memory");

enum Barrier {
  WEIGHTS_READY = 1,
  WEIGHTS_TAKEN,
  CONCLUDED,
  LOADER_BARRIER,
  OWN_BARRIER
};  // the last plus a warpgroup's number
