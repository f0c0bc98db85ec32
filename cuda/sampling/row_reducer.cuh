// Reductions over one row of VOCAB logits, by a cluster of CLUSTER blocks of THREADS.
//
// The row is cut into PARTS, and the results of their warps are joined in a fixed order. So one
// block may take the parts in turn, or a cluster's blocks take one each, and the arithmetic is the
// same. All the cluster's threads make the same calls, and all get the result.
#pragma once

#include "common/select.cuh"

template <class C>
class RowReducer {
  static constexpr int PART = ceil_div(C::VOCAB, C::PARTS), WARPS = C::THREADS / 32;
  static_assert(C::CLUSTER == 1 || C::CLUSTER == C::PARTS);

 public:
  // `rank` is the block's in its cluster. No block writes to one that has not started.
  __device__ explicit RowReducer(u32 rank) : rank_(rank) {
    if constexpr (C::CLUSTER > 1) {
      cluster_arrive_relaxed();
      cluster_wait();
    }
  }

  // The index of the best `score_of(logit, id)`.
  __device__ int best(const float* logits, auto score_of) {
    const auto key_of = [&](float logit, int i) { return rank_key(score_of(logit, i), i); };
    return index_of(reduce<u64>(logits, key_of, [](u64 a, u64 b) { return max(a, b); }));
  }

  __device__ int best(const float* logits) {
    return best(logits, [](float logit, int) { return logit; });
  }

  template <class T>
  __device__ T sum(const float* logits, auto term_of) {
    return reduce<T>(logits, term_of, [](T a, T b) { return a + b; });
  }

 private:
  // Joining zero to a value must leave it as it is.
  template <class T>
  __device__ T reduce(const float* logits, auto term_of, auto join) {
    const auto of_lanes = [&](T x) {
#pragma unroll
      for (int step = 1; step < 32; step *= 2) x = join(x, __shfl_xor_sync(ALL_LANES, x, step));
      return x;
    };
    // A warp writes only after all have read the round before the last, so two places do.
    __shared__ T places[2][C::PARTS * WARPS];
    T* const of_warps = places[rounds_++ % 2];
    if constexpr (C::CLUSTER == 1) {
#pragma unroll 1
      for (int part = 0; part < C::PARTS; ++part) {
        const T own = of_lanes(of_thread<T>(part, logits, term_of, join));
        if (lane() == 0) of_warps[part * WARPS + warp()] = own;
      }
      __syncthreads();
    } else {
      const T own = of_lanes(of_thread<T>(rank_, logits, term_of, join));
      if (lane() < C::CLUSTER) *in_block(of_warps + rank_ * WARPS + warp(), lane()) = own;
      cluster_arrive();
      cluster_wait();
    }
    T total = 0;
    for (int i = lane(); i < C::PARTS * WARPS; i += 32) total = join(total, of_warps[i]);
    return of_lanes(total);
  }

  template <class T>
  __device__ static T of_thread(int part, const float* logits, auto term_of, auto join) {
    constexpr int AT_ONCE = smaller(ceil_div(PART, C::THREADS), 8);
    const int end = min((part + 1) * PART, C::VOCAB);
    T own = 0;
#pragma unroll 1
    for (int first = part * PART + threadIdx.x; first < end; first += AT_ONCE * C::THREADS) {
      float some[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) some[i] = logits[min(first + i * C::THREADS, end - 1)];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        const int id = first + i * C::THREADS;
        const T term = term_of(some[i], id);
        own = join(own, id < end ? term : T(0));
      }
    }
    return own;
  }

  const u32 rank_;
  u32 rounds_ = 0;
};
