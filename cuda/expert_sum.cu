// Adds a token's routed experts in the order of their choice, then the shared expert.
//
//   ids     i32  [tokens, CHOSEN]          read; a negative id adds nothing
//   routed  bf16 [tokens, CHOSEN, WIDTH]   read
//   shared  bf16 [tokens, WIDTH]           read, unless null
//   out     bf16 [tokens, WIDTH]           written in full

#include "common.cuh"

KERNEL(expert_sum, ExpertSumParams) {
  wait_for_producers();
  const i64 token = blockIdx.x;
  const int channel = (blockIdx.y * THREADS + threadIdx.x) * 8;
  if (channel >= WIDTH) return;

  Pack<float, 8> sum = {};
  const auto add = [&](const bf16* row, bool counts) {
    const auto term = load<8>(row + channel);  // Loaded either way, so as not to wait for the id.
#pragma unroll
    for (int i = 0; i < 8; ++i) sum[i] += counts ? term[i] : 0.f;
  };
#pragma unroll
  for (int rank = 0; rank < CHOSEN; ++rank) {
    add(p.routed + (token * CHOSEN + rank) * WIDTH, p.ids[token * CHOSEN + rank] >= 0);
  }
  if (p.shared) add(p.shared + token * WIDTH, true);
  store(p.out + token * WIDTH + channel, sum);
}
