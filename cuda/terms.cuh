// Sums of rows, in float32 and in the order of the rows. They may have come from another card.
#pragma once

#include "common.cuh"

__device__ inline void add_eight(Pack<float, 8>& sum, const bf16* from) {
  const uint4 pairs = load_fresh(from);
  const auto term = unpack(Pack<u32, 4>{pairs.x, pairs.y, pairs.z, pairs.w});
#pragma unroll
  for (int i = 0; i < 8; ++i) sum[i] += term[i];
}

// Eight values of the sums, from `at` on. Each has TERMS adjacent rows and, if EXTRA, one more.
__device__ inline Pack<float, 8> sum_at(const Terms& of, int at) {
  const i64 row = at / of.width;
  Pack<float, 8> sum = {};
#pragma unroll
  for (int i = 0; i < TERMS; ++i)
    add_eight(sum, of.terms + (row * TERMS + i) * of.width + at % of.width);
  if (EXTRA) add_eight(sum, of.extra + at);
  return sum;
}
