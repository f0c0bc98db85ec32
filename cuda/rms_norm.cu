// Weighted RMS normalisation.
//
//   x    bf16 [rows, WIDTH]   read
//   out  bf16 [rows, WIDTH]   written in full

#include "norm.cuh"

KERNEL(rms_norm, RmsNormParams) {
  const Norm norm(p.norm);
  wait_for_producers();
  const i64 first = i64(blockIdx.x) * WIDTH;
  Pack<float, 8> values[OWN];
  for_own_channels([&](int i, int channel) { values[i] = load<8>(p.x + first + channel); });
  norm.write(values, p.eps, p.out + first);
}
