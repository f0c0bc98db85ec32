// The outputs of mHC's projection that `hc_mix` leaves to `hc_sinkhorn`, for decode.
//
//   weights   f32  [HC_MULT + HC_GATES, HC_MULT, WIDTH]    read from row HC_MULT on
//   residual  bf16 [count, HC_MULT, WIDTH]                 read
//   partials  f32  [count, WIDTH / HC_SLICE, HC_PARTIALS]  written from column HC_MULT on
//
// A warp keeps the weights of N outputs and one slice, and walks over the tokens, AT_ONCE at a
// time. Neighbouring warps take the same slice, and so share its loads.

#include "mhc/mixing.cuh"

constexpr int WIDTH = Config::WIDTH, SLICES = WIDTH / HC_SLICE, AT_ONCE = Config::AT_ONCE;
constexpr int N = Config::N;
using Projection = SliceProjection<WIDTH, N>;

KERNEL(hc_gate_logits, HcGateLogitsParams, N > 2 ? 3 : 0) {
  constexpr int RUNS = HC_GATES / N, TASKS = SLICES * RUNS;
  const int task = blockIdx.x * (Config::THREADS / 32) + warp();
  const int slice = min(task / RUNS, SLICES - 1), first_n = HC_MULT + task % RUNS * N;
  const int channel = slice * HC_SLICE + 4 * lane();
  const Projection projection(p.weights + first_n * HC_MULT * WIDTH, channel);
  wait_for_producers();
  if (task >= TASKS) return;

  for (int first = AT_ONCE * blockIdx.y; first < p.count; first += AT_ONCE * gridDim.y) {
    Projection::Copies x[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const i64 token = min(first + i, p.count - 1);
      projection.load_copies(x[i], p.residual + token * HC_MULT * WIDTH + channel);
    }
    const auto partials = [&](int i) {
      return p.partials + (i64(first + i) * SLICES + slice) * HC_PARTIALS;
    };
    const int tokens = min(p.count - first, AT_ONCE);
    Pack<float, AT_ONCE * N> products;
    Pack<float, AT_ONCE> squares;
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const Projection::Sums sums = projection.of_lane(x[i]);
      squares[i] = sums.squares;
#pragma unroll
      for (int n = 0; n < N; ++n) products[i * N + n] = sums.products[n];
    }
    const float product = warp_sums(products), all_squares = warp_sums(squares);
    if (lane() < tokens * N) partials(lane() / N)[first_n + lane() % N] = product;
    if (lane() < tokens && first_n == HC_MULT) partials(lane())[HC_PARTIALS - 1] = all_squares;
  }
}
