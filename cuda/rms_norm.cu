// Weighted RMS normalisation.
//
//   x    bf16 [rows, WIDTH]   read
//   out  bf16 [rows, WIDTH]   written in full

#include "norm.cuh"

KERNEL(rms_norm, RmsNormParams) {
  wait_for_producers();
  const i64 first = i64(blockIdx.x) * WIDTH;
  normalise_row([&](int channel) { return load<8>(p.x + first + channel); }, p.norm, p.eps,
                p.out + first);
}
