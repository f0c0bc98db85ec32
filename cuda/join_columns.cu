// Puts the ranks' columns side by side. The grid has a row of blocks for each row.
//
//   parts  f32 [RANKS, rows, width]   read; other cards have written it
//   out    f32 [rows, RANKS, width]   written in full

#include "common.cuh"

KERNEL(join_columns, JoinColumnsParams) {
  wait_for_producers();
  const i64 row = blockIdx.y, rows = gridDim.y;
  const int column = blockIdx.x * THREADS + threadIdx.x;
  if (column >= p.width) return;
  const volatile float* parts = p.parts;
#pragma unroll
  for (int rank = 0; rank < RANKS; ++rank) {
    p.out[(row * RANKS + rank) * p.width + column] = parts[(rank * rows + row) * p.width + column];
  }
}
