// Indexer top-k: for each query, the positions of its PICKS best-scoring keys.
//
//   scores  f32 [rows, score_width]   read; only the entries that the row's position can see, and
//                                     none if they number PICKS or fewer
//   picked  i32 [rows, PICKS]         written in full: ascending positions, then -1
//
// Of two equal scores the lower position wins. NaN ranks below every number.
//
// One block for each row. Once the threshold is known, each warp counts the survivors in its own
// stretch and a prefix sum places them; an atomic cursor would make their order vary.

#include "select.cuh"

KERNEL(indexer_topk, IndexerTopkParams) {
  wait_for_producers();
  const int count = max(p.rows[blockIdx.x].position + 1, 0) / INDEX_RATIO;
  int* picked = p.picked + i64(blockIdx.x) * PICKS;
  if (count <= PICKS) {
    for (int i = threadIdx.x; i < PICKS; i += THREADS) picked[i] = i < count ? i : -1;
    return;
  }

  const float* scores = p.scores + i64(blockIdx.x) * p.score_width;
  const u64 threshold = select_best(scores, count, PICKS);

  const int lane = threadIdx.x % 32, stretch = ceil_div(count, THREADS) * 32;
  const int begin = threadIdx.x / 32 * stretch, end = min(begin + stretch, count);
  const auto survives = [&](int i) { return i < end && rank_key(scores[i], i) >= threshold; };
  u32 own = 0;
#pragma unroll 4
  for (int i = begin + lane; i < end; i += 32) own += survives(i);
  u32 cursor = __shfl_sync(ALL_LANES, block_sum_before(own), 0);
#pragma unroll 4
  for (int first = begin; first < end; first += 32) {
    const u32 survivors = __ballot_sync(ALL_LANES, survives(first + lane));
    if (survivors >> lane & 1) picked[cursor + __popc(survivors & ~(~0u << lane))] = first + lane;
    cursor += __popc(survivors);
  }
}
