// The shared memory of attend.cu. The build also defines BLOCK_HEADS and STAGES.
#pragma once
#include "common/mbarrier.cuh"

constexpr int HEADS = BLOCK_HEADS, OCTETS = HEADS / 8, HEAD_PAIRS = HEADS / 2;
constexpr int WARPS = 8, LOADER_WARPS = 4, KEYS = FP8 ? 64 : 32, KEY_PAIRS = KEYS / 2;
constexpr int SPANS = V4 ? 2 : 1;  // runs of columns that share a scale, in a quarter of a row

// Whether the copy engine brings the rows. It cannot swizzle them, and padding would double a bf16 row's requests to
// L2.
#define WHOLE_ROWS (SM >= 90 && FP8 && !V4)

constexpr int LATENT_LINES = FP8 ? 4 : 8;  // of 128 bytes; the RoPE part is one more

using Work = Share<HEADS, KEYS>;

// Either layout spares ldmatrix bank conflicts on eight adjacent keys, and on every second of sixteen.
// An address is that of a 16-byte chunk. `more_chunks` has no bit in common with `chunk`, and a group is 16 keys.
struct alignas(128) Stage {
  static INLINE int bank_of(int key) { return key / 2 % 8 ^ key % 2 * 4; }

#if WHOLE_ROWS
  u8 rows[KEYS][PITCH];

  INLINE const u8* row(int key) const { return rows[key / 16 * 16 + key % 2 * 8 + bank_of(key)]; }
  INLINE const uint4& scales(int key) const { return *(const uint4*)(row(key) + LATENT); }

  INLINE u32 address(int line, int key, int chunk, int more_chunks = 0, int more_groups = 0) const {
    const int offset = (line == LATENT_LINES ? ROPE_OFFSET : 128 * line) + 16 * (chunk + more_chunks);
    return shared_address(row(key)) + offset + more_groups * 16 * PITCH;
  }
#else
  static constexpr int PANEL_BYTES = KEYS * 128;  // the same line of every key

  u8 panels[LATENT_LINES + ROPE][PANEL_BYTES];
#if FP8
  uint4 scales_by_key[KEYS];

  INLINE const uint4& scales(int key) const { return scales_by_key[key]; }
#endif

  INLINE u32 address(int line, int key, int chunk, int more_chunks = 0, int more_groups = 0) const {
    const u32 offset = 128 * key + 16 * (chunk ^ bank_of(key));
    return shared_address(panels) + line * PANEL_BYTES + (offset ^ 16 * more_chunks) + more_groups * 16 * 128;
  }
#endif
};

INLINE u32 warp_number() { return threadIdx.x / 32; }
INLINE u32 lane_number() { return threadIdx.x % 32; }

// A warp arrives once, by instructions that SM80 has too.
struct Signal : Phases {
  INLINE void arrive() {
    __syncwarp();
    if (lane_number() == 0) asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
};

// What goes round the ring with a tile. The last one has no valid key.
struct StageState {
  Signal filled, emptied;
  u8 valid[8];  // bit k: key k is in the cache

  INLINE u64 valid_keys() const { return KEYS == 64 ? *(const u64*)valid : *(const u32*)valid; }
};

struct Shared {
  Stage stages[STAGES];
  // Of two keys and two heads. The warp that adds up a pair of heads leaves their weights in the same place.
  float4 partial_logits[QUARTERS][HEAD_PAIRS][32];
  StageState states[STAGES];
  float2 decays[HEAD_PAIRS];
  float norms[HEADS], lses_log2[HEADS], largest_sums[HEADS][WARPS];

  INLINE float4& logits(int quarter, int head_pair, int key_pair) {
    return partial_logits[quarter][head_pair][key_pair ^ head_pair % 4 * 2];
  }

  // Of a head's weights for eight keys, times the scales of a span. The next head's are at this ^ NEXT_HEAD.
  static constexpr u32 NEXT_HEAD = 128 + 16;
  static INLINE u32 weights_offset(u32 head, u32 chunk) {
    return head / 2 * 512 + head % 2 * 128 + 16 * (chunk ^ head % 8);
  }
  INLINE u8* weights(int span) { return (u8*)(partial_logits[span / SPANS][0] + span % SPANS * 16); }
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch gives too little shared memory");

// For all warps but the loaders.
INLINE void sync_warps() { asm volatile("bar.sync 1, %0;" ::"n"(32 * WARPS) : "memory"); }
