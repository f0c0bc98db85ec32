// What the two kernels of sparse attention share.
//
// `attention_odds` cuts a row's keys among warps, and `attention_values` its output channels, so
// how either is dealt to blocks cannot show in a result. Logits are in base two, and a tile's odds
// are relative to a whole-numbered peak; bringing tiles to one peak is then exact.
#pragma once

#include "cache_rows.cuh"
#include "widen.cuh"

constexpr float LOG2_E = 1.4426950408889634f;
constexpr int NO_PEAK = -(1 << 24);
constexpr int ALL_HEAD_TILES = ceil_div(HEADS, 16);
constexpr int HEAD_BLOCKS = ceil_div(ALL_HEAD_TILES, HEAD_TILES);
// Runs of 64 channels. The last is the rotated part, and each other has one scale.
constexpr int GROUPS = HEAD_DIM / 64;

__device__ inline int warp() { return threadIdx.x / 32; }
__device__ inline int lane() { return threadIdx.x % 32; }
__device__ inline int g() { return lane() / 4; }
__device__ inline int t() { return lane() % 4; }

__device__ inline int window_of(const Row& row) { return min(max(row.position + 1, 0), WINDOW); }

// A row's keys are its window, oldest first, and then its entries.
__device__ inline int key_count(const Row& row) {
  const int visible = RATIO ? max(row.position + 1, 0) / max(RATIO, 1) : 0;
  return window_of(row) + (PICKS ? min(visible, PICKS) : visible);
}

// Lane t of `attention_values` needs keys 2t and 2t + 1 of each eight, and finds them adjacent.
__device__ inline int scale_place(int key) { return key % 8 / 2 * 8 + key / 8 * 2 + key % 2; }
