// What the attention kernel and the merge of its splits share.
#pragma once

#include "common.cuh"

// Softmax runs in base two.
constexpr float LOG2_E = 1.4426950408889634f;

// One split's result for one head.
struct Partial {
  float sums[HEAD_DIM];  // Of odds times value. Unwritten if the split has no keys.
  float peak;            // The largest logit, to which the odds are relative.
  float total;           // Of the odds.
  float unused[2];
};

// Divides N adjacent sums by the softmax's denominator, in which the sink counts once; undoes the
// query's rotation; and stores them.
template <int N>
__device__ inline void finish_head(Pack<float, N> sums, float peak, float total, float sink,
                                   int channel, const float* turns, bf16* out) {
  const float scale = 1.f / (total + exp2f(sink * LOG2_E - peak));
#pragma unroll
  for (int i = 0; i < N; ++i) sums[i] *= scale;
  const int rotated = channel - (HEAD_DIM - ROPE_DIM);
  if (rotated >= 0) rotate(sums, turns + rotated, -1.f);
  store(out + channel, sums);
}
