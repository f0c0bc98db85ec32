// mHC's arithmetic on one lane's channels of the residual's copies.
#pragma once

#include "common/block.cuh"

// A token's gates. If SEPARATE, its output gates and its mixing matrix lie in two arrays.
template <bool SEPARATE>
__device__ inline Pack<float, HC_GATES> load_gates(const auto& p, i64 token) {
  if (!SEPARATE) return load<HC_GATES>(p.gates + token * HC_GATES);
  constexpr int CELLS = HC_MULT * HC_MULT;
  const auto post = load<HC_MULT>(p.gates + token * HC_MULT);
  const auto comb = load<CELLS>(p.separate.comb + token * CELLS);
  Pack<float, HC_GATES> gates;
#pragma unroll
  for (int i = 0; i < HC_GATES; ++i) gates[i] = i < HC_MULT ? post[i] : comb[i - HC_MULT];
  return gates;
}

// The post-mix: mixes the copies `x`, and adds the sublayer's result `y` to each.
template <int N>
__device__ inline void post_mix(Pack<u32, N / 2> (&x)[HC_MULT], const Pack<float, N>& y,
                                const Pack<float, HC_GATES>& gate) {
  Pack<float, N> old[HC_MULT];
#pragma unroll
  for (int from = 0; from < HC_MULT; ++from) old[from] = unpack(x[from]);
#pragma unroll
  for (int to = 0; to < HC_MULT; ++to) {
    Pack<float, N> mixed;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      mixed[i] = gate[to] * y[i];
#pragma unroll
      for (int from = 0; from < HC_MULT; ++from) {
        mixed[i] = fmaf(gate[HC_MULT + HC_MULT * from + to], old[from][i], mixed[i]);
      }
    }
    x[to] = pack(mixed);
  }
}

// N outputs of the projection over one slice of channels, by one warp, for decode.
template <int WIDTH, int N>
class SliceProjection {
 public:
  static_assert(HC_SLICE == 4 * 32);
  using Copies = Pack<u32, 2>[HC_MULT];

  struct Sums {
    Pack<float, N> products;
    float squares;
  };

  // Reads only weights: N rows from `weights` on, at this lane's first channel.
  __device__ SliceProjection(const float* weights, int channel) {
#pragma unroll
    for (int i = 0; i < N * HC_MULT; ++i) {
      const float4 quad =
          load_weight(reinterpret_cast<const float4*>(weights + i * WIDTH + channel));
      weights_[i / HC_MULT][i % HC_MULT] = {quad.x, quad.y, quad.z, quad.w};
    }
  }

  __device__ static void load_copies(Copies& x, const bf16* first) {
#pragma unroll
    for (int copy = 0; copy < HC_MULT; ++copy) x[copy] = load_pack<u32, 2>(first + copy * WIDTH);
  }

  // Over this lane's channels.
  __device__ Sums of_lane(const Copies& x) const {
    Sums sums = {};
#pragma unroll
    for (int copy = 0; copy < HC_MULT; ++copy) {
      const Quad values = unpack(x[copy]);
      sums.squares = add_squares(sums.squares, values);
#pragma unroll
      for (int i = 0; i < 4 * N; ++i) {
        float& product = sums.products[i % N];
        product = fmaf(weights_[i % N][copy][i / N], values[i / N], product);
      }
    }
    return sums;
  }

 private:
  Quad weights_[N][HC_MULT];
};
