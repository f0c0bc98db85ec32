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
  const int lane = threadIdx.x;
  const float gate_scale = load_weight(p.scale + 1), mix_scale = load_weight(p.scale + 2);
  const float gate_base = load_weight(p.base + STREAMS + lane % STREAMS);
  const float mix_base = load_weight(p.base + 2 * STREAMS + lane % 16);
  wait_for_producers();
  const float gate =
      gate_scale * hc_projection<STREAMS, STREAMS>(p.parts, blockIdx.x, p.eps) + gate_base;
  float mix = mix_scale * hc_projection<2 * STREAMS, 16>(p.parts, blockIdx.x, p.eps) + mix_base;

  mix = expf(mix - warp_max<4>(mix));
  mix = mix / warp_sum<4>(mix) + p.hc_eps;
  // Lanes `step` apart hold a line. Its three other cells are fetched at once, not in two rounds.
  const auto balance = [&](int step) {
    const auto other = [&](int i) { return __shfl_xor_sync(ALL_LANES, mix, i * step); };
    mix = __fdividef(mix, (mix + other(1)) + (other(2) + other(3)) + p.hc_eps);
  };
  balance(STREAMS);
  for (int round = 1; round < p.rounds; ++round) {
    balance(1);
    balance(STREAMS);
  }

  float* gates = p.gates + i64(blockIdx.x) * HC_GATES;
  if (lane < STREAMS) gates[lane] = 2.f * sigmoid(gate);
  if (lane < 16) gates[STREAMS + lane] = mix;
}
