// Rotates the indexer's queries, and gives them the Hadamard transform that FP8 keys have.
//
//   rope     f32  [rows, ROPE_DIM]           read
//   queries  bf16 [rows, HEADS, INDEX_DIM]   rewritten in place; `count` is rows * HEADS
//
// One warp for each head.

#include "cache_rows.cuh"

KERNEL(index_query, IndexQueryParams) {
  wait_for_producers();
  const i64 head = blockIdx.x * WARPS + threadIdx.x / 32;
  if (head >= p.count) return;
  const int channel = threadIdx.x % 32 * 4, rotated = channel - (INDEX_DIM - ROPE_DIM);
  bf16* mine = p.queries + head * INDEX_DIM + channel;
  Quad x = load<4>(mine);
  if (rotated >= 0) rotate(x, p.rope + head / HEADS * ROPE_DIM + rotated);
  store(mine, hadamard(x));
}
