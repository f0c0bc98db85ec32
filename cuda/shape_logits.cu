// Masks, penalises and biases each row of logits, into a copy.
//
//   shapings  Shaping [draws]          read; says where in `words` each row's mask and edits are
//   logits    f32     [draws, VOCAB]   read
//   shaped    f32     [draws, VOCAB]   written in full; minus infinity where a mask has no bit
//
// One block for each row. No two edits of a row name the same token.

#include "common.cuh"

KERNEL(shape_logits, ShapeLogitsParams) {
  wait_for_producers();
  const Shaping shaping = p.shapings[blockIdx.x];
  const float* logits = p.logits + i64(blockIdx.x) * VOCAB;
  float* shaped = p.shaped + i64(blockIdx.x) * VOCAB;
#pragma unroll 8
  for (int i = threadIdx.x; i < VOCAB; i += THREADS) {
    const bool allowed = shaping.mask < 0 || (p.words[shaping.mask + i / 32] >> i % 32 & 1);
    shaped[i] = allowed ? logits[i] : minus_infinity();
  }
  __syncthreads();  // An edit reads what another thread copied.
  for (int i = threadIdx.x; i < shaping.edit_count; i += THREADS) {
    const u32* edit = p.words + shaping.edits + EDIT_WORDS * i;
    const float logit = shaped[edit[0]], penalty = __uint_as_float(edit[1]);
    const float edited =
        (logit > 0.f ? logit / penalty : logit * penalty) + __uint_as_float(edit[2]);
    shaped[edit[0]] = fminf(edited, 0x1.fffffep127f);
  }
}
