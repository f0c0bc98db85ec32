// Samples a draft from each row of a drafter's logits, with the noise and the filters that the
// model will have `index` positions after the request's. A cluster for each row.
//
//   logits  f32 [requests, VOCAB]  read
//   drafts  i32 [requests]         written in full; -1 for padding
//
// Any logits give some token. A NaN is passed over, and without a finite maximum there is no noise.

#include "sampling/sampler.cuh"

KERNEL(sample_draft, SampleDraftParams, 2) {
  const i64 row = blockIdx.x / Config::CLUSTER;
  const u32 rank = blockIdx.x % Config::CLUSTER;
  RowReducer<Config> reducer(rank);
  wait_for_producers();
  SampleRequest request = p.requests[row];
  int token = -1;
  if (request.slot >= 0) {
    const float* logits = p.logits + row * Config::VOCAB;
    token = reducer.best(logits);
    request.position += p.index;
    if (request.temperature > 0.f && fabsf(logits[token]) < -minus_infinity())
      token = sample_token(reducer, logits, token, request);
  }
  if (rank == 0 && threadIdx.x == 0) p.drafts[row] = token;
}
