// Sampling from one row of VOCAB logits, by the blocks of a `RowReducer`.
//
// Temperature, top-k, top-p and min-p apply in that order, each to what the last one left. Of equal
// logits the lower id ranks higher. Top-p adds probabilities as integers, so its cut is the same in
// every run. The sample is the largest of logit plus Gumbel noise, keyed by seed, choice, position
// and id. Each block finds the cuts for itself.
#pragma once

#include "common/random.cuh"
#include "sampling/row_reducer.cuh"

// `favourite` is the id of the best logit, which must be finite.
template <class C>
__device__ inline int sample_token(RowReducer<C>& reducer, const float* logits, int favourite,
                                   const SampleRequest& request) {
  const float max_logit = logits[favourite];
  const auto tempered = [&](float logit) { return (logit - max_logit) / request.temperature; };
  u64 threshold = request.top_k && request.top_k < C::VOCAB
                      ? select_best<C::THREADS>(logits, C::VOCAB, request.top_k)
                      : 0;
  threshold = max(threshold, rank_key(minus_infinity(), LAST_INDEX));  // This cuts any NaN.
  if (request.top_p < 1.f) {
    const auto prob = [&](float logit, u64 key) {
      return key >= threshold ? expf(tempered(logit)) : 0.f;
    };
    const float unit = 0x1p31f / reducer.template sum<float>(logits, [&](float logit, int i) {
      return prob(logit, rank_key(logit, i));
    });
    const auto mass = [&](float logit, u64 key) {
      return __float2uint_rn(prob(logit, key) * unit);
    };
    const u32 total = reducer.template sum<u32>(
        logits, [&](float logit, int i) { return mass(logit, rank_key(logit, i)); });
    const u32 target = min(max(__float2uint_ru(request.top_p * total), 1u), total);
    threshold = max(threshold, select_threshold<C::THREADS>(logits, C::VOCAB, target, mass));
  }

  const u64 key = random_bits(random_bits(request.seed, request.choice), request.position);
  // Small values win, and that is where a float is finest. The cap keeps the noise finite.
  const auto uniform_of = [&](int i) {
    return fminf((float(u32(random_bits(key, i) >> 32)) + 0.5f) * 0x1p-32f, 0x1.fffffep-1f);
  };
  const auto noise_of = [](float uniform) { return -logf(-log1pf(-uniform)); };
  // The noise is at most -log(uniform), so few tokens can pass the favourite, which no filter cuts.
  // The margin is far above what either side is rounded by.
  const float floor = logf(request.min_p), bar = noise_of(uniform_of(favourite)) - 0.01f;
  return reducer.best(logits, [&](float logit, int i) {
    const float own = tempered(logit), uniform = uniform_of(i);
    const bool is_cut = (rank_key(logit, i) < threshold) | (own < floor);
    if (is_cut | (own - __logf(uniform) < bar)) return minus_infinity();
    return own + noise_of(uniform);
  });
}
