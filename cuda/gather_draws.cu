// Picks out the rows that tokens are drawn from.
//
//   x    bf16 [rows, WIDTH]    read at each draw's row
//   out  bf16 [draws, WIDTH]   written in full

#include "common.cuh"

KERNEL(gather_draws, GatherDrawsParams) {
  wait_for_producers();
  const bf16* from = p.x + i64(p.draws[blockIdx.x].row) * WIDTH;
  for (int channel = 8 * threadIdx.x; channel < WIDTH; channel += 8 * THREADS) {
    store(p.out + i64(blockIdx.x) * WIDTH + channel, load<8>(from + channel));
  }
}
