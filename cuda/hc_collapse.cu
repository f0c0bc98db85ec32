// A sublayer's input: the streams, weighted by the projection's first four outputs, added and
// normalised.
//
//   streams  bf16 [tokens, STREAMS, WIDTH]     read
//   parts    f32  [tokens, SLICES, HC_PARTS]   read
//   out      bf16 [tokens, WIDTH]              written in full

#include "hc.cuh"
#include "norm.cuh"

KERNEL(hc_collapse, HcCollapseParams) {
  const float scale = load_weight(p.scale), base = load_weight(p.base + threadIdx.x % STREAMS);
  wait_for_producers();
  const i64 token = blockIdx.x;

  const float mine = sigmoid(scale * hc_projection(p.parts, token, p.eps) + base) + p.hc_eps;
  float shares[STREAMS];
#pragma unroll
  for (int s = 0; s < STREAMS; ++s) shares[s] = __shfl_sync(ALL_LANES, mine, s);

  const auto collapsed = [&](int channel) {
    Pack<float, 8> sum = {};
#pragma unroll
    for (int s = 0; s < STREAMS; ++s) {
      const auto x = load<8>(p.streams + (token * STREAMS + s) * WIDTH + channel);
#pragma unroll
      for (int i = 0; i < 8; ++i) sum[i] = fmaf(shares[s], x[i], sum[i]);
    }
    return sum;
  };
  normalise_row(collapsed, p.norm, p.eps, p.out + token * WIDTH);
}
