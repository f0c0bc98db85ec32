// One projection of the routed experts, for the groups that `expert_groups` made.
//
//   experts  i32  [groups]                 read; -1 for an unused group
//   members  i32  [groups, BLOCK_TOKENS]   read; choices (token * CHOSEN + rank), then -1
//   shares   f32  [choices]                read if GATED
//   x        bf16 [rows, INPUTS]           read; a row for each token if GATED, else for each
//   choice out      bf16 [choices, OUTPUTS]       written for every member
//
// If GATED the result is the choice's share times the clamped SwiGLU.

#include "product.cuh"

KERNEL(expert_linear, ExpertLinearParams) {
  wait_for_producers();  // Which weights to fetch depends on the routing.
  const int expert = p.experts[blockIdx.y];
  if (expert < 0) return;
  const int* members = p.members + blockIdx.y * BLOCK_TOKENS;

  Product product(p.weights, expert, blockIdx.x * BLOCK_OUTPUTS);
  product.run(
      p.x,
      [&](int member) {
        const int choice = members[member];
        return GATED && choice >= 0 ? choice / CHOSEN : choice;
      },
      [&](int member, int output, const Outputs& values, const Outputs& up) {
        const int choice = members[member];
        if (choice < 0) return;
        store_outputs(p.out + i64(choice) * OUTPUTS, output,
                      GATED ? swiglu(values, up, p.limit, p.shares[choice]) : values);
      });
}
