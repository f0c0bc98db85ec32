// Adds rows in their order: a token's experts, or the ranks' parts of one slice of a message.
//
//   terms  bf16 [rows, TERMS, width]   read
//   extra  bf16 [rows, width]          read if EXTRA, and added last
//   out    bf16 [rows, width]          written in full

#include "terms.cuh"

KERNEL(add_terms, AddTermsParams) {
  wait_for_producers();
  const int at = (blockIdx.x * THREADS + threadIdx.x) * 8;
  if (at < p.sum.values) store(p.out + at, sum_at(p.sum, at));
}
