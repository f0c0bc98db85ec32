// One-shot all-reduce of a small message. With no values, it is a barrier of all ranks.
//
//   sum    as for add_partials; rounded to bf16, that is this rank's message
//   out    bf16 [rows, width]   written in full: the messages' sum, in rank order
//   group  as `one_shot.cuh` says
//
// Every rank must launch as many blocks, and at most BARRIER_BLOCKS.

#include "comm/one_shot.cuh"

KERNEL(all_reduce, AllReduceParams) {
  wait_for_producers();
  const OneShot<Config::RANKS> ranks(p.group, blockIdx.x, gridDim.x);
  const int first = (blockIdx.x * Config::THREADS + threadIdx.x) * 8,
            step = gridDim.x * Config::THREADS * 8;
  for (int at = first; at < p.sum.values; at += step) ranks.send(at, sum_at<Config>(p.sum, at));
  ranks.barrier();
  for (int at = first; at < p.sum.values; at += step) store(p.out + at, ranks.receive<8>(at));
}
