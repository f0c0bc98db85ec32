// A dense projection, or if GATED the clamped SwiGLU of two.
//
//   x    bf16   [count, GROUPS * INPUTS]   read; output o takes group o / (OUTPUTS / GROUPS)
//   out  OUTPUT [count, OUTPUTS]           written in full
//
// Token tiles are the grid's fast axis, so the blocks that share weights run together.

#include "product.cuh"

static_assert(GROUPS == 1 || OUTPUTS / GROUPS % BLOCK_OUTPUTS == 0);

KERNEL(linear, LinearParams) {
  const int first_token = blockIdx.x * BLOCK_TOKENS, first_output = blockIdx.y * BLOCK_OUTPUTS;
  Product product(p.weights, 0, first_output);
  wait_for_producers();

  const int present = p.count - first_token, group = first_output / (OUTPUTS / GROUPS);
  product.run(
      p.x, [&](int token) { return token < present ? (first_token + token) * GROUPS + group : -1; },
      [&](int token, int output, const Outputs& values, const Outputs& up) {
        if (token >= present) return;
        store_outputs(static_cast<OUTPUT*>(p.out) + i64(first_token + token) * OUTPUTS, output,
                      GATED ? swiglu(values, up, p.limit, 1.f) : values);
      });
}
