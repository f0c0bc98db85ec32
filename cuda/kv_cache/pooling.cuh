// The pooling of a group of RATIO tokens, by a block of threads with four of WIDTH channels each.
//
// Each channel has its own softmax over the group. At ratio 4 that also takes in the group before
// it, through the first half of that group's channels.
#pragma once

#include "common/block.cuh"

template <int WIDTH, int RATIO>
struct GroupPooling {
  static constexpr int OVERLAP = RATIO == 4 ? 2 : 1, SLOTS = OVERLAP * RATIO,
                       SPAN = OVERLAP * WIDTH;

  __device__ static bool ends_group(const Row& row) {
    return row.position >= 0 && row.position % RATIO == RATIO - 1;
  }

  // `earlier(back)` gives the values and scores, a SPAN of each, of so many positions before the
  // group's last `position`.
  __device__ static Quad pool(int position, const float* bias, auto earlier) {
    constexpr int AT_ONCE = 8;
    // A long group's rounds would each wait for memory.
#pragma unroll 1
    for (int i = threadIdx.x; SLOTS > AT_ONCE && i < SLOTS; i += WIDTH / 4) {
      prefetch(earlier(SLOTS - 1 - i), 2 * SPAN * sizeof(float));
      prefetch(bias + i * SPAN, SPAN * sizeof(float));
    }
    const float none = minus_infinity();
    Quad highest = {none, none, none, none}, total = {}, pooled = {};
    for (int first = 0; first < SLOTS; first += AT_ONCE) {
      Quad values[AT_ONCE], scores[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        const int slot = first + i, back = SLOTS - 1 - slot;
        const int channel = slot / RATIO * WIDTH + 4 * threadIdx.x;
        // A branch would keep the loads from being in flight together.
        const bool exists = slot >= SLOTS - RATIO || back <= position;
        const float* from = earlier(exists ? back : 0) + channel;
        const Quad of_slot = load<4>(bias + slot % RATIO * SPAN + channel);
        const Quad value = load<4>(from), score = load<4>(from + SPAN);
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          values[i][c] = exists ? value[c] : 0.f;
          scores[i][c] = exists ? score[c] + of_slot[c] : none;
        }
      }
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const float before = highest[c];
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) highest[c] = fmaxf(highest[c], scores[i][c]);
        const float rescale = expf(before - highest[c]);
        total[c] *= rescale;
        pooled[c] *= rescale;
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
          const float weight = expf(scores[i][c] - highest[c]);
          total[c] += weight;
          pooled[c] = fmaf(weight, values[i][c], pooled[c]);
        }
      }
    }
#pragma unroll
    for (int c = 0; c < 4; ++c) pooled[c] /= total[c];
    return pooled;
  }
};
