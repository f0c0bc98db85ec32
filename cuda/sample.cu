// Draws one token for each row of logits.
//
//   logits      f32   [draws, VOCAB]   read
//   shaped      f32   [draws, VOCAB]   if SHAPED, read: drawn from in place of the logits, which
//                                      still give the log probabilities
//   drawn       Drawn [draws]          written, but for padding entries and unasked alternatives
//   last_drawn  i32   [slots]          written at each draw's slot
//
// Temperature, top-k, top-p and min-p apply in that order, each to what the last one left. Of equal
// logits the lower id ranks higher. A row with a NaN, or no finite maximum, gives token -1.
//
// One block for each row. Top-p adds probabilities as integers, so its cut is the same in every
// run. The draw is the largest of logit plus Gumbel noise, keyed by seed, choice, position and id.

#include "random.cuh"
#include "select.cuh"

// The index of the best `score_of(logit, id)`.
template <class ScoreOf>
__device__ inline int best_of(const float* logits, ScoreOf score_of) {
  u64 best = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < VOCAB; i += THREADS) {
    best = max(best, rank_key(score_of(logits[i], i), i));
  }
  return index_of(block_max(best, u64(0)));
}

template <class T, class TermOf>
__device__ inline T sum_of(const float* logits, TermOf term_of) {
  T sum = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < VOCAB; i += THREADS) sum += term_of(logits[i], i);
  return block_sum(sum);
}

__device__ inline int draw_token(const float* logits, float peak, const Draw& draw) {
  const auto tempered = [&](float logit) { return (logit - peak) / draw.temperature; };
  u64 threshold = draw.top_k && draw.top_k < VOCAB ? select_best(logits, VOCAB, draw.top_k) : 0;
  if (draw.top_p < 1.f) {
    const auto odds = [&](float logit, u64 key) {
      return key >= threshold ? expf(tempered(logit)) : 0.f;
    };
    const float unit = 0x1p31f / sum_of<float>(logits, [&](float logit, int i) {
                         return odds(logit, rank_key(logit, i));
                       });
    const auto mass = [&](float logit, u64 key) {
      return __float2uint_rn(odds(logit, key) * unit);
    };
    const u32 total =
        sum_of<u32>(logits, [&](float logit, int i) { return mass(logit, rank_key(logit, i)); });
    const u32 target = min(max(__float2uint_ru(draw.top_p * total), 1u), total);
    threshold = max(threshold, select_threshold(logits, VOCAB, target, mass));
  }

  const u64 key = random_bits(random_bits(draw.seed, draw.choice), draw.position);
  const float floor = logf(draw.min_p);
  return best_of(logits, [&](float logit, int i) {
    if (rank_key(logit, i) < threshold || tempered(logit) < floor) return minus_infinity();
    // Small values win, and that is where a float is finest. The cap keeps the noise finite.
    const float uniform =
        fminf((float(u32(random_bits(key, i) >> 32)) + 0.5f) * 0x1p-32f, 0x1.fffffep-1f);
    return tempered(logit) - logf(-log1pf(-uniform));
  });
}

__device__ inline void list_likeliest(const float* logits, int wanted, float peak, float log_total,
                                      Drawn& drawn) {
  __shared__ u64 keys[MAX_TOP_LOGPROBS];
  __shared__ u32 found;
  if (threadIdx.x == 0) found = 0;
  const u64 threshold = select_best(logits, VOCAB, wanted);
  for (int i = threadIdx.x; i < VOCAB; i += THREADS) {
    const u64 key = rank_key(logits[i], i);
    if (key >= threshold) keys[atomicAdd(&found, 1)] = key;
  }
  __syncthreads();
  if (threadIdx.x >= wanted) return;
  int rank = 0;
  for (int i = 0; i < wanted; ++i) rank += keys[i] > keys[threadIdx.x];
  const int token = index_of(keys[threadIdx.x]);
  drawn.top_tokens[rank] = token;
  drawn.top_logprobs[rank] = logits[token] - peak - log_total;
}

KERNEL(sample, SampleParams) {
  wait_for_producers();
  const Draw draw = p.draws[blockIdx.x];
  if (draw.slot < 0) return;
  const float* logits = p.logits + i64(blockIdx.x) * VOCAB;
  Drawn& drawn = p.drawn[blockIdx.x];

  int token = best_of(logits, [](float logit, int) { return logit; });
  const float peak = logits[token];
  const float log_total =
      logf(sum_of<float>(logits, [&](float logit, int) { return expf(logit - peak); }));
#if SHAPED
  const float* shaped = p.shaped + i64(blockIdx.x) * VOCAB;
  token = best_of(shaped, [](float logit, int) { return logit; });
  const bool finite = log_total == log_total && shaped[token] > minus_infinity();
  if (finite && draw.temperature > 0.f) token = draw_token(shaped, shaped[token], draw);
#else
  const bool finite = log_total == log_total;
  if (finite && draw.temperature > 0.f) token = draw_token(logits, peak, draw);
#endif
  if (threadIdx.x == 0) {
    drawn.token = finite ? token : -1;
    drawn.logprob = logits[token] - peak - log_total;
    p.last_drawn[draw.slot] = token;  // A step that is already queued needs an id that exists.
  }
  if (finite && draw.top_logprobs) {
    list_likeliest(logits, min(draw.top_logprobs, u32(VOCAB)), peak, log_total, drawn);
  }
}
