// The last step of a hyper-connection's projection, shared by the two kernels that use it.
#pragma once

#include "common.cuh"

constexpr int SLICES = WIDTH / HC_SLICE;

// Lane i gets output i of one token's projection, after normalisation. A whole warp calls this.
__device__ inline float hc_projection(const float* parts, i64 token, float eps) {
  const float* mine = parts + token * SLICES * HC_PARTS + min(threadIdx.x % 32, HC_PARTS - 1);
  float sum = 0.f;
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) sum += mine[slice * HC_PARTS];
  return sum * inverse_rms(__shfl_sync(ALL_LANES, sum, HC_PARTS - 1), STREAMS * WIDTH, eps);
}
