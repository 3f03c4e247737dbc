// `Visibility` of picking.py. The build defines PERIOD, START, SPAN and LAG.
#pragma once
#include "common/ptx.cuh"

// How many keys a token sees that sees `tokens` tokens, which is not negative.
INLINE int keys_seen(int tokens) {
  if (PERIOD == 1 && LAG == 0) return tokens;
  const u32 shifted = max(tokens - LAG, 0);
  return shifted / PERIOD * SPAN + min(max((int)(shifted % PERIOD) - START, 0), SPAN);
}
