// Chooses each token's experts, by its id if HASHED and else by score, and their shares.
//
//   tokens  i32 [tokens]            read; a negative token is padding, and gets id -1 and share 0
//   logits  f32 [tokens, EXPERTS]   read
//   table   i32 [vocab, CHOSEN]     read if HASHED
//   bias    f32 [EXPERTS]           read otherwise; it sways the choice but not the shares
//   ids     i32 [tokens, CHOSEN]    written in full, best first; the lower id wins a tie
//   shares  f32 [tokens, CHOSEN]    written in full
//
// One warp for each token; lane r ends up with the choice of rank r.

#include "select.cuh"

static_assert(THREADS == 32 && CHOSEN <= 32);

__device__ inline float affinity(float logit) {
  return sqrtf(logit > 20.f ? logit : log1pf(expf(logit)));
}

__device__ inline int choose_by_score(const float* logits, const float* bias) {
  constexpr int OWN = ceil_div(EXPERTS, 32);
  const int lane = threadIdx.x;
  u32 scores[OWN];  // Zero marks an expert that is taken or absent; NaN gets 1.
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    const int expert = 32 * i + lane;
    scores[i] = expert < EXPERTS ? max(ordered(affinity(logits[expert]) + bias[expert]), 1u) : 0;
  }
  int mine = 0;
  for (int rank = 0; rank < CHOSEN; ++rank) {
    u32 best = 0, expert = 0;
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      if (scores[i] > best) best = scores[i], expert = 32 * i + lane;
    }
    const bool leads = best == __reduce_max_sync(ALL_LANES, best);
    const u32 winner = __reduce_min_sync(ALL_LANES, leads ? expert : EXPERTS);
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      if (32 * i + lane == winner) scores[i] = 0;
    }
    if (lane == rank) mine = winner;
  }
  return mine;
}

KERNEL(route, RouteParams) {
  wait_for_producers();
  const i64 row = blockIdx.x;
  const int lane = threadIdx.x, token = p.tokens[row];
  const float* logits = p.logits + row * EXPERTS;
  const bool chosen = lane < CHOSEN && token >= 0;

  int expert = 0;
  if constexpr (HASHED) {
    if (chosen) expert = p.table[i64(token) * CHOSEN + lane];
  } else {
    expert = choose_by_score(logits, p.bias);
  }
  const float weight = chosen ? affinity(logits[expert]) : 0.f, total = warp_sum(weight);
  if (lane < CHOSEN) {
    p.ids[row * CHOSEN + lane] = chosen ? expert : -1;
    p.shares[row * CHOSEN + lane] = p.scaling * weight / (total + 1e-20f);
  }
}
