// How the parts of a split row pass from an attention kernel to merge.cu.
//
// A part is VALUE_DIM values in fp16, which has three more bits than the output, and a Summary for each quarter of
// them. Both lie in the order token, head, split.
#pragma once
#include "common/ptx.cuh"

constexpr int VALUE_DIM = 512, QUARTERS = 4;
constexpr float LN_2 = 0.6931471805599453f;
constexpr float NO_LOGIT = -3e38f;  // finite, so that a masked logit minus the running maximum is never NaN

// From a softmax's maximum and its sum of weights. Gives the factor that normalizes what was accumulated.
// The sink, a logit that may be -inf, takes its share of the weight and stays out of the LSE.
INLINE float finish_softmax(float top, float total, float sink, float& lse_log2) {
  lse_log2 = top + __log2f(total);
  return total == 0 ? 0 : __fdividef(1, total + fast_exp2(sink * (1 / LN_2) - top));
}

struct alignas(8) Summary {
  float lse_log2;
  float unit;  // the stored values times this are the attention over the part's own keys
};
