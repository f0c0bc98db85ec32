// Samples a draft from each row of a drafter's logits, with the noise and the filters that the
// model will have `index` positions after the request's. A cluster for each row.
//
//   logits  f32 [requests, VOCAB]  read
//   drafts  i32 [requests]         written in full; -1 for padding, and some token whatever the
//   logits

#include "sampling/sampler.cuh"

KERNEL(sample_draft, SampleDraftParams, 2) {
  RowReducer<Config> reducer;
  wait_for_producers();
  SampleRequest request = p.requests[reducer.row()];
  int token = -1;
  if (request.slot >= 0) {
    const float* logits = p.logits + i64(reducer.row()) * Config::VOCAB;
    token = reducer.best(logits);
    if (request.temperature > 0.f) {
      const float max_logit = logits[token];
      const float total =
          reducer.sum<float>(logits, [&](float logit, int) { return expf(logit - max_logit); });
      request.position += p.index;
      if (total == total) token = sample_token(reducer, logits, max_logit, request);
    }
  }
  if (reducer.rank() == 0 && threadIdx.x == 0) p.drafts[reducer.row()] = token;
}
