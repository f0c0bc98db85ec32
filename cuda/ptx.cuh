// Every line of inline PTX. All of it exists on both SM90 and SM120.
#pragma once

using u8 = unsigned char;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

// Waits for the kernels that this one depends on, then lets the next one start its prologue.
// Every thread calls this before it touches anything but weights, and before any return: a block
// that left early would let this grid's successor overtake its predecessor.
__device__ inline void wait_for_producers() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
}

// A load that may stand before `wait_for_producers`. For weights only.
template <class T>
__device__ inline T load_weight(const T* from) {
  return __ldg(from);
}

// d += a * b, with a 16 x 16 and b 16 x 8 in bf16. With g = lane / 4 and t = lane % 4, a lane
// gives rows g (a0, a2) and g + 8 (a1, a3) of a and column g of b, and gets columns 2t and 2t + 1
// of rows g (d0, d1) and g + 8 (d2, d3). The sum does not care which four k a lane stands for, as
// long as a and b agree, so the kernels give each lane adjacent ones and load them whole.
__device__ inline void mma(float (&d)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// Transposes an 8 x 8 matrix of which each lane holds columns 2t and 2t + 1 of row g.
__device__ inline u32 transpose(u32 pair) {
  u32 out;
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(out) : "r"(pair));
  return out;
}

template <int BYTES>
__device__ inline void copy_async(void* shared, const void* global) {
  const u32 to = static_cast<u32>(__cvta_generic_to_shared(shared));
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(global));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(global), "n"(BYTES));
  }
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's committed groups of copies are unfinished.
template <int PENDING>
__device__ inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Picks four of the eight bytes; a selector nibble of 8 or more spreads that byte's sign instead.
__device__ inline u32 permute(u32 low, u32 high, u32 selectors) {
  u32 out;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(out) : "r"(low), "r"(high), "r"(selectors));
  return out;
}

__device__ inline u32 multiply_bf16x2(u32 a, u32 b) {
  u32 out;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(out) : "r"(a), "r"(b));
  return out;
}

__device__ inline u32 to_bf16x2(float first, float second) {
  u32 out;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(out) : "f"(second), "f"(first));
  return out;
}

__device__ inline u32 to_e4m3x2(float first, float second) {
  unsigned short out;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(out) : "f"(second), "f"(first));
  return out;
}
