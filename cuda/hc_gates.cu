// How a sublayer's result will be written back: four output gates, and a mixing matrix that
// Sinkhorn's iteration makes doubly stochastic.
//
//   parts  f32 [tokens, SLICES, HC_PARTS]   read
//   gates  f32 [tokens, HC_GATES]           written in full; the matrix's first index is the source
//
// One warp for each token, a lane for each cell. Nothing needs the result until the sublayer ends,
// so this long chain of divisions runs beside it.

#include "hc.cuh"

static_assert(THREADS == 32 && STREAMS == 4);

KERNEL(hc_gates, HcGatesParams) {
  wait_for_producers();
  const int lane = threadIdx.x, cell = 2 * STREAMS + lane % 16;
  const float projected = hc_projection(p.parts, blockIdx.x, p.eps);
  float* gates = p.gates + i64(blockIdx.x) * HC_GATES;
  if (lane / STREAMS == 1) {
    gates[lane - STREAMS] = 2.f * sigmoid(p.scale[1] * projected + p.base[lane]);
  }

  float mix = p.scale[2] * __shfl_sync(ALL_LANES, projected, cell) + p.base[cell];
  mix = expf(mix - warp_max<4>(mix));
  mix = mix / warp_sum<4>(mix) + p.hc_eps;
  for (int round = 0; round < max(p.rounds, 1); ++round) {
    if (round > 0) mix /= warp_sum<4>(mix) + p.hc_eps;
    const float pair = mix + __shfl_xor_sync(ALL_LANES, mix, 4);
    mix /= pair + __shfl_xor_sync(ALL_LANES, pair, 8) + p.hc_eps;
  }
  if (lane < 16) gates[STREAMS + lane] = mix;
}
