// One projection of the routed experts. A block takes a group: up to TOKEN_ROWS choices (token *
// CHOSEN + rank) that name one expert.
//
//   experts  i32  [groups]               read; negative for an unused group
//   members  i32  [groups, TOKEN_ROWS]   read if GROUPED; choices, then -1
//   shares   f32  [choices]              read if GATED
//   x        bf16 [rows, INPUTS]         read; a row for each token if GATED, else for each choice
//   out      bf16 [choices, OUTPUTS]     written for every choice that names an expert
//
// If GATED the result is the choice's share times the clamped SwiGLU. If NEXT_VALUES > 0, an expert
// has so many bytes of values, and NEXT_SCALES of scales, in the `next` projection; each block ends
// by sending its share of them to L2, which keeps memory busy between the two launches.
//
// Groups come from `expert_groups`. With at most 64 choices that launch is saved: `experts` is then
// each choice's own, and a block finds the group that its choice begins, if it begins one.

#include "product.cuh"

static_assert(PARTS == 1 && TOKEN_ROWS <= THREADS && (GROUPED || TOKEN_ROWS <= 32));

struct Group {
  int expert;
  int member;  // Thread m has member m.
};

__device__ inline Group find_group(const ExpertLinearParams& p) {
  const int expert = p.experts[blockIdx.y], lane = threadIdx.x % 32;
  if (GROUPED) return {expert, p.members[blockIdx.y * TOKEN_ROWS + threadIdx.x % TOKEN_ROWS]};
  const auto alike = [&](u32 i) -> u64 {
    return __ballot_sync(ALL_LANES, p.experts[min(i, gridDim.y - 1)] == expert && i < gridDim.y);
  };
  const u64 all = alike(lane) | alike(32 + lane) << 32;
  u64 later = all >> blockIdx.y << blockIdx.y;
  const bool begins = __popcll(all ^ later) % TOKEN_ROWS == 0;
#pragma unroll
  for (int i = 0; i < TOKEN_ROWS - 1; ++i) later &= later - (i < lane);
  return {begins ? expert : -1, __ffsll(later) - 1};
}

template <int BYTES>
__device__ inline void send_share(const u8* all, int expert) {
  constexpr int SHARE = BYTES / ceil_div(OUTPUTS, BLOCK_OUTPUTS) / 16 * 16;
  if (SHARE > 0) prefetch(all + i64(expert) * BYTES + blockIdx.x * SHARE, SHARE);
}

KERNEL(expert_linear, ExpertLinearParams) {
  __shared__ int members[TOKEN_ROWS];
  wait_for_producers<true>();  // Which weights to fetch depends on the routing.
  const Group group = find_group(p);
  if (group.expert < 0) return;
  if (threadIdx.x < TOKEN_ROWS) members[threadIdx.x] = group.member;
  Product product(p.weights, group.expert, blockIdx.x * BLOCK_OUTPUTS);
  __syncthreads();

  product.run<false>(
      p.x,
      [&](int member) {
        const int choice = members[member];
        return GATED && choice >= 0 ? choice / CHOSEN : choice;
      },
      [&](int member, int output, const Outputs& values, const Outputs& up) {
        const int choice = members[member];
        if (choice < 0) return;
        store_outputs<OUTPUTS>(p.out, choice, output,
                               GATED ? swiglu(values, up, p.limit, p.shares[choice]) : values);
      });

  if (NEXT_VALUES > 0 && threadIdx.x == THREADS - 1) {
    send_share<NEXT_VALUES>(p.next.values, group.expert);
    send_share<NEXT_SCALES>(p.next.scales, group.expert);
  }
}
