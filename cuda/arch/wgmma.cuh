// Hopper's warpgroup MMAs, which only the `Sm90` kernel set uses. A warpgroup is four warps that
// start at a multiple of four, and all its threads make each of these calls together.
#pragma once

#include "arch/mbarrier.cuh"

constexpr int WARPGROUP_THREADS = 128;

// The type of both operands. An MMA is 32 bytes deep, and only a 16-bit operand can be transposed.
struct WgmmaBf16 {
  static constexpr char NAME[] = "k16.f32.bf16.bf16";
  static constexpr bool TRANSPOSES = true;
};
struct WgmmaF16 {
  static constexpr char NAME[] = "k16.f32.f16.f16";
  static constexpr bool TRANSPOSES = true;
};
struct WgmmaE4m3 {
  static constexpr char NAME[] = "k32.f32.e4m3.e4m3";
  static constexpr bool TRANSPOSES = false;
};

// Describes an operand in shared memory, made of atoms of eight rows of `SWIZZLE` bytes, which are
// aligned to their size. A row's 16-byte chunks are exchanged as `wgmma_offset` says.
//
// With the depth along the rows, `stride` is the bytes between atoms that follow one another in M
// or N, and `leading` is unused. Transposed, `stride` is between atoms that follow in depth, and
// `leading` between those in N. Adding `bytes / 16` to the result moves its start.
template <int SWIZZLE = 128>
__device__ inline u64 wgmma_descriptor(const void* shared, u32 stride = 8 * SWIZZLE,
                                       u32 leading = 16) {
  static_assert(SWIZZLE == 128 || SWIZZLE == 64 || SWIZZLE == 32);
  constexpr u32 MODE = SWIZZLE == 128 ? 1 : SWIZZLE == 64 ? 2 : 3;
  const u32 low = (shared_address(shared) & 0x3ffff) >> 4 | leading >> 4 << 16;
  return u64(MODE << 30 | stride >> 4) << 32 | low;
}

// Where a byte of a row lies among atoms that follow one another.
template <int SWIZZLE = 128>
__device__ inline u32 wgmma_offset(u32 row, u32 byte) {
  const u32 plain = row * SWIZZLE + byte;
  return plain ^ (plain >> 3 & (SWIZZLE - 16));
}

// Lets MMAs and bulk copies see this thread's ordinary writes and `cp.async` to shared memory. It
// goes before the barrier that hands them over.
__device__ inline void fence_async_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Goes before the first MMA, and between any other access to its registers and an MMA.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most `PENDING` of the latest committed groups are unfinished.
template <int PENDING = 0>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving accesses to `d` across the fence or the wait beside it.
template <int COUNT>
__device__ inline void fence_registers(float (&d)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

// The instruction's last operands, which say whether each one in shared memory is transposed.
template <bool... TRANSPOSED>
struct WgmmaFlags;
template <>
struct WgmmaFlags<> {
  static constexpr char TEXT[] = "";
};
template <bool B>
struct WgmmaFlags<B> {
  static constexpr char TEXT[] = {',', '0' + B, 0};
};
template <bool A, bool B>
struct WgmmaFlags<A, B> {
  static constexpr char TEXT[] = {',', '0' + A, ',', '0' + B, 0};
};

// PTX cannot name a range of operands, so each width lists its sums and numbers what follows them.
// clang-format off
#define WGMMA_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define WGMMA_8(i) WGMMA_4(i), WGMMA_4(i + 4)
#define WGMMA_16(i) WGMMA_8(i), WGMMA_8(i + 8)
#define WGMMA_32(i) WGMMA_16(i), WGMMA_16(i + 16)
#define WGMMA_64(i) WGMMA_32(i), WGMMA_32(i + 32)
#define WGMMA_TEN(t) ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define WGMMA_N8 "%0,%1,%2,%3"
#define WGMMA_N16 WGMMA_N8 ",%4,%5,%6,%7"
#define WGMMA_N24 WGMMA_N16 ",%8,%9,%10,%11"
#define WGMMA_N32 WGMMA_N24 ",%12,%13,%14,%15"
#define WGMMA_N40 WGMMA_N32 ",%16,%17,%18,%19"
#define WGMMA_N48 WGMMA_N40 ",%20,%21,%22,%23"
#define WGMMA_N56 WGMMA_N48 ",%24,%25,%26,%27"
#define WGMMA_N64 WGMMA_N56 ",%28,%29,%30,%31"
#define WGMMA_N72 WGMMA_N64 ",%32,%33,%34,%35"
#define WGMMA_N80 WGMMA_N72 ",%36,%37,%38,%39"
#define WGMMA_N88 WGMMA_N80 ",%40,%41,%42,%43"
#define WGMMA_N96 WGMMA_N88 ",%44,%45,%46,%47"
#define WGMMA_N104 WGMMA_N96 ",%48,%49,%50,%51"
#define WGMMA_N112 WGMMA_N104 ",%52,%53,%54,%55"
#define WGMMA_N120 WGMMA_N112 ",%56,%57,%58,%59"
#define WGMMA_N128 WGMMA_N120 ",%60,%61,%62,%63"
#define WGMMA_N256 WGMMA_N128 ",%64,%65,%66,%67,%68,%69" WGMMA_TEN(7) WGMMA_TEN(8) WGMMA_TEN(9) \
  WGMMA_TEN(10) WGMMA_TEN(11) ",%120,%121,%122,%123,%124,%125,%126,%127"

#define WGMMA_TEXT(n, add, type, a, b, flags) \
  "{ .reg .pred p; setp.ne.u32 p, %" #add ", 0; wgmma.mma_async.sync.aligned.m64n" #n "%" #type \
  " {" WGMMA_N##n "}, " a ", %" #b ", p, 1, 1%" #flags "; }"
#define WGMMA_WIDTH(n, i0, i1, i2, i3, i4, i5, i6, i7, ...) \
  if constexpr (SUMS == n / 2 && sizeof(A) == sizeof(u64)) \
    asm volatile(WGMMA_TEXT(n, i0, i1, "%" #i4, i2, i3) : __VA_ARGS__ \
                 : "r"(u32(add)), "C"(Type::NAME), "l"(b), "C"(Flags::TEXT), "l"(a)); \
  else if constexpr (SUMS == n / 2) \
    asm volatile(WGMMA_TEXT(n, i0, i1, "{%" #i4 ",%" #i5 ",%" #i6 ",%" #i7 "}", i2, i3) : __VA_ARGS__ \
                 : "r"(u32(add)), "C"(Type::NAME), "l"(b), "C"(Flags::TEXT), \
                   "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))

template <class Type, class Flags, int SUMS, class A>
__device__ inline void issue_wgmma(float (&d)[SUMS], const A& a, u64 b, bool add) {
  static_assert(SUMS % 4 == 0 && (SUMS <= 64 || SUMS == 128));
  WGMMA_WIDTH(8, 4, 5, 6, 7, 8, 9, 10, 11, WGMMA_4(0));
  WGMMA_WIDTH(16, 8, 9, 10, 11, 12, 13, 14, 15, WGMMA_8(0));
  WGMMA_WIDTH(24, 12, 13, 14, 15, 16, 17, 18, 19, WGMMA_8(0), WGMMA_4(8));
  WGMMA_WIDTH(32, 16, 17, 18, 19, 20, 21, 22, 23, WGMMA_16(0));
  WGMMA_WIDTH(40, 20, 21, 22, 23, 24, 25, 26, 27, WGMMA_16(0), WGMMA_4(16));
  WGMMA_WIDTH(48, 24, 25, 26, 27, 28, 29, 30, 31, WGMMA_16(0), WGMMA_8(16));
  WGMMA_WIDTH(56, 28, 29, 30, 31, 32, 33, 34, 35, WGMMA_16(0), WGMMA_8(16), WGMMA_4(24));
  WGMMA_WIDTH(64, 32, 33, 34, 35, 36, 37, 38, 39, WGMMA_32(0));
  WGMMA_WIDTH(72, 36, 37, 38, 39, 40, 41, 42, 43, WGMMA_32(0), WGMMA_4(32));
  WGMMA_WIDTH(80, 40, 41, 42, 43, 44, 45, 46, 47, WGMMA_32(0), WGMMA_8(32));
  WGMMA_WIDTH(88, 44, 45, 46, 47, 48, 49, 50, 51, WGMMA_32(0), WGMMA_8(32), WGMMA_4(40));
  WGMMA_WIDTH(96, 48, 49, 50, 51, 52, 53, 54, 55, WGMMA_32(0), WGMMA_16(32));
  WGMMA_WIDTH(104, 52, 53, 54, 55, 56, 57, 58, 59, WGMMA_32(0), WGMMA_16(32), WGMMA_4(48));
  WGMMA_WIDTH(112, 56, 57, 58, 59, 60, 61, 62, 63, WGMMA_32(0), WGMMA_16(32), WGMMA_8(48));
  WGMMA_WIDTH(120, 60, 61, 62, 63, 64, 65, 66, 67, WGMMA_32(0), WGMMA_16(32), WGMMA_8(48), WGMMA_4(56));
  WGMMA_WIDTH(128, 64, 65, 66, 67, 68, 69, 70, 71, WGMMA_64(0));
  WGMMA_WIDTH(256, 128, 129, 130, 131, 132, 133, 134, 135, WGMMA_64(0), WGMMA_64(64));
}
// clang-format on

// Starts d = a * b, or d += a * b if `add`, with 64 rows of a and 2 * SUMS columns of b. `b` is a
// descriptor, and `a` is either one or four words. Warp w has rows 16w on, in the lanes of `mma`:
// `a` as it gives them, and d[4j] to d[4j + 3] for columns 8j on. Here the order of k matters.
template <class Type, bool TRANSPOSED_B = false, bool TRANSPOSED_A = false, int SUMS, class A>
__device__ inline void wgmma(float (&d)[SUMS], const A& a, u64 b, bool add = true) {
  constexpr bool IS_SHARED = sizeof(A) == sizeof(u64);
  static_assert((Type::TRANSPOSES || !TRANSPOSED_B) &&
                (!TRANSPOSED_A || (Type::TRANSPOSES && IS_SHARED)));
  if constexpr (!Type::TRANSPOSES)
    issue_wgmma<Type, WgmmaFlags<>>(d, a, b, add);
  else if constexpr (IS_SHARED)
    issue_wgmma<Type, WgmmaFlags<TRANSPOSED_A, TRANSPOSED_B>>(d, a, b, add);
  else
    issue_wgmma<Type, WgmmaFlags<TRANSPOSED_B>>(d, a, b, add);
}
