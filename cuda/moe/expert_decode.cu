// `expert_linear` for decode over repacked FP4 experts, with the same operands.
//
// The next kernel may start only when this one is nearly done. Blocks that start beside a full GPU
// land unevenly, and these kernels take as long as their busiest multiprocessor.
//
// The exception is a down projection that is EARLY: a few lone choices, whose weights all fit the
// GPU's shared memory. A block fetches them before its wait, for the expert that it then finds, and
// again if that has changed. Memory would idle meanwhile, so the next kernels start at once.

#include "arch/gpu_scope.cuh"
#include "gemm/gemm.cuh"
#include "moe/decode.cuh"
#include "moe/groups.cuh"

using Projection = ExpertGemm<Config::Gemm>;
SHARED_MEMORY(Projection::Shared)

KERNEL(expert_decode, ExpertLinearParams, Projection::RESIDENT_BLOCKS) {
  constexpr int BLOCK_M = Config::Gemm::BLOCK_M;
  constexpr bool GATED = Config::Gemm::GATED;
  __shared__ int members[BLOCK_M];
  __shared__ float topk_weights[BLOCK_M];
  Projection gemm(shared_memory(), blockIdx.x * Projection::BLOCK_N);
  // A lone choice can fetch its row while its expert is on the way.
  constexpr bool ALONE = BLOCK_M == 1 && !Config::GROUPED, EARLY = Config::EARLY;
  static_assert(!EARLY || (ALONE && Config::Gemm::STAGES == 1));
  int guess = -1;
  if constexpr (EARLY) {
    launch_dependents();
    guess = load_relaxed(p.early_experts + blockIdx.y);
    if (u32(guess) < p.expert_count) gemm.fetch_expert(p.weights, guess);
  }
  wait_and_hold_dependents();  // Which weights to fetch depends on the routing.

  const int expert = EARLY ? load_relaxed(p.experts + blockIdx.y)
                           : find_group<Config>(p, blockIdx.y, gridDim.y, members);
  const bool exists = u32(expert) < p.expert_count;
  if (!ALONE) {
    if (!exists) return;
    __syncthreads();
  }
  const auto member = [&](int m) { return ALONE ? int(blockIdx.y) : members[m]; };
  gemm.fetch_rows(reinterpret_cast<const bf16*>(p.x.values), [&](int m) {
    const int choice = member(m);
    return GATED && choice >= 0 ? choice / Config::TOPK : choice;
  });
  if (!exists) return gemm.abandon();
  if (!EARLY || expert != guess) {
    if (EARLY) gemm.abandon();
    gemm.fetch_expert(p.weights, expert);
  }

  // The main loop has a barrier before its epilogue.
  if (GATED && threadIdx.x < BLOCK_M)
    topk_weights[threadIdx.x] = p.topk_weights[max(member(threadIdx.x), 0)];
  const auto epilogue = [&](int m, int n, float value, float up) {
    const int choice = member(m);
    if (choice < 0) return;
    const Pack<float, 1> result = {value};
    store(p.out + i64(choice) * Config::Gemm::N + n,
          GATED ? swiglu(result, {up}, p.limit, topk_weights[m]) : result);
  };
  const auto near_end = [&] {
    launch_dependents();
    prefetch_next<Config, Projection::BLOCK_N>(p.next, expert, blockIdx.x);
  };
  // A group's members come first.
  gemm.run(epilogue, near_end, BLOCK_M > 8 && uniform(members[BLOCK_M / 2]) < 0);
}
