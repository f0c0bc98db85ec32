// A thread block: its entry point, its shared memory, and reductions in a fixed order.
#pragma once

#include "common/numbers.cuh"

// A `.cu` file is compiled after the `Config` that its op's descriptor generates. With a number of
// resident blocks, the kernel may take all the registers that so many leave it.
#define KERNEL(name, Params, ...)                                                          \
  extern "C" __global__ void __launch_bounds__(Config::THREADS __VA_OPT__(, ) __VA_ARGS__) \
      name(const __grid_constant__ Params p)

// Defines `shared_memory()`. The launch reads the size from the compiled module.
#define SHARED_MEMORY(...)                           \
  extern "C" {                                       \
  __device__ u32 shared_bytes = sizeof(__VA_ARGS__); \
  }                                                  \
  __device__ inline __VA_ARGS__& shared_memory() { return dynamic_shared<__VA_ARGS__>(); }

template <class T>
__device__ inline T& dynamic_shared() {
  extern __shared__ __align__(128) u8 bytes[];
  return *reinterpret_cast<T*>(bytes);
}

constexpr u32 ALL_LANES = 0xffffffff;

__device__ inline int warp() { return threadIdx.x / 32; }
__device__ inline int lane() { return threadIdx.x % 32; }

// The same value, which the compiler then knows to be the same in all lanes.
__device__ inline int uniform(int x) { return __shfl_sync(ALL_LANES, x, 0); }

// The same value, from here on: the compiler does not move what follows from it out of a loop.
__device__ inline u32 pinned(u32 x) {
  asm volatile("" : "+r"(x));
  return x;
}

// The same shared memory, with its address in a register. The compiler would otherwise read a slow
// special register for it, again in every branch.
template <class T>
__device__ inline T& in_register(T& shared) {
  return *static_cast<T*>(__cvta_shared_to_generic(uniform(__cvta_generic_to_shared(&shared))));
}

// A lane's row of an mma fragment, and its place in that row.
__device__ inline int g() { return threadIdx.x % 32 / 4; }
__device__ inline int t() { return threadIdx.x % 4; }

// Calls `visit(i, row, column)` for this thread's share of ROWS x COLUMNS items. A thread's rows
// lie a constant apart, so their addresses need one register between them; i counts them.
template <int THREADS, int ROWS, int COLUMNS, class Visit>
__device__ inline void for_each_item(Visit visit) {
  constexpr int ACROSS = smaller(COLUMNS & -COLUMNS, THREADS), DOWN = THREADS / ACROSS;
#pragma unroll
  for (int i = 0; i < ceil_div(ROWS, DOWN); ++i) {
    const u32 row = threadIdx.x / ACROSS + i * DOWN;
    if (ROWS % DOWN != 0 && row >= ROWS) continue;
#pragma unroll
    for (int column = 0; column < COLUMNS; column += ACROSS) {
      visit(i, row, threadIdx.x % ACROSS + column);
    }
  }
}

// The sum over each aligned group of LANES lanes, the same in all of them.
template <int LANES = 32, class T>
__device__ inline T warp_sum(T x) {
#pragma unroll
  for (int step = 1; step < LANES; step *= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
  return x;
}

// Lane i gets the `warp_sum` of value i % COUNT. At each step a lane keeps half of its values.
template <int STEP = 1, int COUNT>
__device__ inline float warp_sums(const Pack<float, COUNT>& values) {
  static_assert((COUNT & (COUNT - 1)) == 0 && COUNT * STEP <= 32);
  if constexpr (STEP == 32) {
    return values[0];
  } else {
    const bool odd = lane() & STEP;
    Pack<float, ceil_div(COUNT, 2)> kept;
#pragma unroll
    for (int i = 0; i < COUNT; i += 2) {
      const float low = values[i], high = values[(i + 1) % COUNT];
      kept[i / 2] = (odd ? high : low) + __shfl_xor_sync(ALL_LANES, odd ? low : high, STEP);
    }
    return warp_sums<2 * STEP>(kept);
  }
}

template <int LANES = 32, class T>
__device__ inline T warp_max(T x) {
#pragma unroll
  for (int step = 1; step < LANES; step *= 2) x = max(x, __shfl_xor_sync(ALL_LANES, x, step));
  return x;
}

// Applies a warp's reduction to the whole block. Every thread gets the result.
template <int THREADS, class T, class Reduce>
__device__ inline T block_reduce(T x, T identity, Reduce reduce) {
  constexpr int WARPS = THREADS / 32;
  x = reduce(x);
  if constexpr (WARPS > 1) {
    __shared__ T of_warp[WARPS];
    if (lane() == 0) of_warp[warp()] = x;
    __syncthreads();
    x = reduce(lane() < WARPS ? of_warp[lane()] : identity);
    __syncthreads();  // The next call overwrites what slower warps still read.
  }
  return x;
}

template <int THREADS, class T>
__device__ inline T block_sum(T x) {
  return block_reduce<THREADS>(x, T(0), [](T y) { return warp_sum(y); });
}

// The sum of x over the lanes up to and including this one.
__device__ inline u32 warp_sum_through(u32 x) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) x = add_from_below(x, step);
  return x;
}

// The sum of x over the threads before this one, and if asked for over all of them. A barrier must
// stand between two calls, since the second overwrites what slower warps read in the first.
template <int THREADS>
__device__ inline u32 block_sum_before(u32 x, u32* total = nullptr) {
  __shared__ u32 of_warp[THREADS / 32];
  const u32 through = warp_sum_through(x);
  if (lane() == 31) of_warp[warp()] = through;
  __syncthreads();
  const u32 other = lane() < THREADS / 32 ? of_warp[lane()] : 0;
  if (total) *total = __reduce_add_sync(ALL_LANES, other);
  return __reduce_add_sync(ALL_LANES, lane() < warp() ? other : 0) + through - x;
}
