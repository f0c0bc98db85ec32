// RMS normalisation of one row by one block.
#pragma once

#include "common.cuh"

// Writes the normalised row whose eight values from a channel on are `values_at(channel)`.
template <class ValuesAt>
__device__ inline void normalise_row(ValuesAt values_at, const bf16* norm, float eps, bf16* out) {
  constexpr int OWN = ceil_div(WIDTH, 8 * THREADS);
  Pack<float, 8> values[OWN], gains[OWN];
  float squares = 0.f;
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const int channel = 8 * (threadIdx.x + i * THREADS);
    if (channel >= WIDTH) continue;
    gains[i] = load<8>(norm + channel);
    values[i] = values_at(channel);
    squares = add_squares(squares, values[i]);
  }
  const float scale = inverse_rms(block_sum(squares), WIDTH, eps);
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const int channel = 8 * (threadIdx.x + i * THREADS);
    if (channel >= WIDTH) continue;
#pragma unroll
    for (int j = 0; j < 8; ++j) values[i][j] = values[i][j] * scale * gains[i][j];
    store(out + channel, values[i]);
  }
}
