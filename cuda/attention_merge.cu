// Joins the splits of sparse attention, in their order.
//
//   partials  Partial [rows, HEADS, SPLITS]     read
//   out       bf16    [rows, HEADS, HEAD_DIM]   written in full
//
// One block for each head of each row.

#include "attention.cuh"

static_assert(4 * THREADS == HEAD_DIM);

KERNEL(attention_merge, AttentionMergeParams) {
  const i64 head = blockIdx.x;
  const float sink = load_weight(p.sink + head % HEADS);
  wait_for_producers();
  const Partial* partials = reinterpret_cast<const Partial*>(p.partials) + head * SPLITS;
  const int channel = 4 * threadIdx.x;

  float peak = minus_infinity(), total = 0.f;
#pragma unroll
  for (int s = 0; s < SPLITS; ++s) peak = fmaxf(peak, partials[s].peak);
  Pack<float, 4> sums = {};
#pragma unroll
  for (int s = 0; s < SPLITS; ++s) {
    const auto part = load<4>(partials[s].sums + channel);
    const bool empty = partials[s].total == 0.f;
    const float fade = empty ? 0.f : exp2f(partials[s].peak - peak);
    total = fmaf(fade, partials[s].total, total);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = fmaf(fade, empty ? 0.f : part[i], sums[i]);
  }
  finish_head(sums, peak, total, sink, channel, p.rope + head / HEADS * ROPE_DIM,
              p.out + head * HEAD_DIM);
}
