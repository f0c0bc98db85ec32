// Samples one token for each row of logits, with its log probability. A cluster for each row.
//
//   logits     f32     [requests, VOCAB]  read
//   processed  f32     [requests, VOCAB]  if PROCESSED, read: sampled in place of the logits, which
//                                         still give the log probabilities
//   sampled    Sampled [requests]         written, but for padding and unasked alternatives
//
// A row with a NaN, or no finite maximum, gives token -1.

#include "sampling/sampler.cuh"

constexpr int THREADS = Config::THREADS, VOCAB = Config::VOCAB;

__device__ inline void list_likeliest(const float* logits, int wanted, float max_logit,
                                      float log_total, Sampled& sampled) {
  __shared__ u64 keys[MAX_TOP_LOGPROBS];
  __shared__ u32 found;
  if (threadIdx.x == 0) found = 0;
  const u64 threshold = select_best<THREADS>(logits, VOCAB, wanted);
  for (int i = threadIdx.x; i < VOCAB; i += THREADS) {
    const u64 key = rank_key(logits[i], i);
    if (key >= threshold) keys[atomicAdd(&found, 1)] = key;
  }
  __syncthreads();
  if (threadIdx.x >= wanted) return;
  int rank = 0;
  for (int i = 0; i < wanted; ++i) rank += keys[i] > keys[threadIdx.x];
  const int token = index_of(keys[threadIdx.x]);
  sampled.top_tokens[rank] = token;
  sampled.top_logprobs[rank] = logits[token] - max_logit - log_total;
}

KERNEL(sample, SampleParams, 2) {
  const i64 row = blockIdx.x / Config::CLUSTER;
  const u32 rank = blockIdx.x % Config::CLUSTER;
  RowReducer<Config> reducer(rank);
  wait_for_producers();
  const SampleRequest request = p.requests[row];
  if (request.slot < 0) return;
  const float* logits = p.logits + row * VOCAB;
  Sampled& sampled = p.sampled[row];

  int token = reducer.best(logits);
  const float max_logit = logits[token];
  const float log_total =
      logf(reducer.sum<float>(logits, [&](float logit, int) { return expf(logit - max_logit); }));
  bool finite = log_total == log_total;
  const float* from = Config::PROCESSED ? p.processed + row * VOCAB : logits;
  if constexpr (Config::PROCESSED) {
    token = reducer.best(from);
    finite = finite && from[token] > minus_infinity();
  }
  if (finite && request.temperature > 0.f) token = sample_token(reducer, from, token, request);
  if (rank > 0) return;
  if (threadIdx.x == 0) {
    sampled.token = finite ? token : -1;
    sampled.logprob = logits[token] - max_logit - log_total;
  }
  if (finite && request.top_logprobs) {
    list_likeliest(logits, min(request.top_logprobs, u32(VOCAB)), max_logit, log_total, sampled);
  }
}
