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
  const Norm norm(p.norm);
  wait_for_producers();
  const i64 token = blockIdx.x;

  Pack<u32, 4> streams[OWN][STREAMS];  // Loaded first, so as not to wait for their weights.
  for_own_channels([&](int i, int channel) {
#pragma unroll
    for (int s = 0; s < STREAMS; ++s) {
      streams[i][s] = load_pack<u32, 4>(p.streams + (token * STREAMS + s) * WIDTH + channel);
    }
  });
  const float mine =
      sigmoid(scale * hc_projection<0, STREAMS>(p.parts, token, p.eps) + base) + p.hc_eps;

  Pack<float, 8> sums[OWN] = {};
#pragma unroll
  for (int s = 0; s < STREAMS; ++s) {
    const float share = __shfl_sync(ALL_LANES, mine, s);
    for_own_channels([&](int i, int) {
      const auto x = unpack(streams[i][s]);
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[i][j] = fmaf(share, x[j], sums[i][j]);
    });
  }
  norm.write(sums, p.eps, p.out + token * WIDTH);
}
