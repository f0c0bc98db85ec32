// The rotation of each row's position, less `back`.
//
//   table  f32 [rows, ROPE_DIM]   written in full: (cos, sin) for each frequency
//
// The angle is a float32 product, as in the model's reference, also where that is coarse.

#include "common.cuh"

static_assert(THREADS == ROPE_DIM / 2);

KERNEL(rope_table, RopeTableParams) {
  wait_for_producers();
  const float angle = float(p.rows[blockIdx.x].position - p.back) * p.frequencies[threadIdx.x];
  Pack<float, 2> turn;
  sincosf(angle, &turn[1], &turn[0]);
  store(p.table + i64(blockIdx.x) * ROPE_DIM + 2 * threadIdx.x, turn);
}
