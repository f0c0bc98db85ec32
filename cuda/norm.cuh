// RMS normalisation of one row by one block.
#pragma once

#include "common.cuh"

// A thread's share of a row: eight values from each of OWN channels on.
constexpr int OWN = ceil_div(WIDTH, 8 * THREADS);

template <class Visit>
__device__ inline void for_own_channels(Visit visit) {
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const int channel = 8 * (threadIdx.x + i * THREADS);
    if (WIDTH % (8 * THREADS) == 0 || channel < WIDTH) visit(i, channel);
  }
}

class Norm {
 public:
  // Reads only weights.
  __device__ explicit Norm(const bf16* gains) {
    for_own_channels([&](int i, int channel) {
      const uint4 words = load_weight(reinterpret_cast<const uint4*>(gains + channel));
      gains_[i] = {words.x, words.y, words.z, words.w};
    });
  }

  __device__ void write(Pack<float, 8> (&values)[OWN], float eps, bf16* out) const {
    float squares = 0.f;
    for_own_channels([&](int i, int) { squares = add_squares(squares, values[i]); });
    const float scale = inverse_rms(block_sum(squares), WIDTH, eps);
    for_own_channels([&](int i, int channel) {
      const auto gains = unpack(gains_[i]);
#pragma unroll
      for (int j = 0; j < 8; ++j) values[i][j] = values[i][j] * scale * gains[j];
      store(out + channel, values[i]);
    });
  }

 private:
  Pack<u32, 4> gains_[OWN];
};
