// Starts all four residual streams as the token's embedding.
//
//   table    bf16 [vocab, WIDTH]             read
//   streams  bf16 [tokens, STREAMS, WIDTH]   written in full; zeros for a negative token

#include "common.cuh"

KERNEL(embed, EmbedParams) {
  wait_for_producers();
  const i64 row = blockIdx.x, token = p.tokens[row];
  for (int channel = 8 * threadIdx.x; channel < WIDTH; channel += 8 * THREADS) {
    const auto values = token < 0 ? Pack<float, 8>{} : load<8>(p.table + token * WIDTH + channel);
#pragma unroll
    for (int s = 0; s < STREAMS; ++s)
      store(p.streams + (row * STREAMS + s) * WIDTH + channel, values);
  }
}
