// Asynchronous copies and tensor-core products. The host twin is tests/emulator/device/matrix.cuh.
#pragma once

#include "device/intrinsics.cuh"
#include "device/runtime.h"

namespace jax_ops::device {

JAX_OPS_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Orders the accesses of a warp's lanes, as `sync_block` does a block's.
JAX_OPS_DEVICE void sync_warp() { __syncwarp(); }

// Starts to copy 4 or 16 bytes to shared memory. Writes zeros, and reads nothing, unless `exists`.
template <int kBytes>
JAX_OPS_DEVICE void cp_async(void* to, const void* from, bool exists) {
  const uint32_t address = shared_address(to), size = exists ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "r"(size));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address), "l"(from),
                 "r"(size));
  }
}

// Predicated, never a branch.
template <int kBytes>
JAX_OPS_DEVICE void cp_async_if(bool condition, void* to, const void* from, bool exists) {
#define JAX_OPS_COPY(cache)                                                     \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %4, 0; @p cp.async." cache        \
               ".shared.global [%0], [%1], %2, %3;}" ::"r"(shared_address(to)), \
               "l"(from), "n"(kBytes), "r"(exists ? kBytes : 0), "r"(int{condition}))
  if constexpr (kBytes == 16) JAX_OPS_COPY("cg");
  if constexpr (kBytes != 16) JAX_OPS_COPY("ca");
#undef JAX_OPS_COPY
}

JAX_OPS_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// After a barrier, `multiply` then sees what the thread has written to shared memory.
JAX_OPS_DEVICE void fence_mma() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Waits for all but the thread's last `pending` commits, up to 2, and fences them likewise.
JAX_OPS_DEVICE void cp_async_wait(int pending) {
  if (pending == 0) asm volatile("cp.async.wait_group 0;" ::: "memory");
  if (pending == 1) asm volatile("cp.async.wait_group 1;" ::: "memory");
  if (pending == 2) asm volatile("cp.async.wait_group 2;" ::: "memory");
  fence_mma();
}

// Four 8 x 8 matrices of 16-bit elements. Lane 8 * i + r names row r of matrix i, and gets from
// each matrix the pair at row lane / 4 and column 2 * (lane % 4).
template <bool kTransposed>
JAX_OPS_DEVICE void ldmatrix(const void* row, uint32_t (&words)[4]) {
#define JAX_OPS_READ(option)                                                                \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])             \
               : "r"(shared_address(row)))
  if constexpr (kTransposed) JAX_OPS_READ(".trans");
  if constexpr (!kTransposed) JAX_OPS_READ("");
#undef JAX_OPS_READ
}

// Tensor cores would cut the low bits off instead.
JAX_OPS_DEVICE uint32_t round_tf32(uint32_t bits) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(as_float(bits)));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(as_float(bits)));
#endif
  return bits;
}

// One warp's product of 16 rows and 8 columns, over 16 terms of 16 bits. The rows and the sums are
// as in `multiply` below, and a lane gives words q and q + 4 of column g.
template <typename T>
JAX_OPS_DEVICE void mma_m16n8k16(float* sums, const uint32_t (&a)[4], uint32_t low, uint32_t high) {
#define JAX_OPS_MULTIPLY(type)                                               \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(low), "r"(high))
  if constexpr (std::is_same_v<T, f16>) JAX_OPS_MULTIPLY("f16");
  if constexpr (std::is_same_v<T, bf16>) JAX_OPS_MULTIPLY("bf16");
#undef JAX_OPS_MULTIPLY
}

// Adds the sums of rows g and g + 8 of such a tile to totals 0 and 2.
template <typename T>
JAX_OPS_DEVICE void add_rows(float (&totals)[4], const uint32_t (&a)[4]) {
  constexpr uint32_t kOnes = std::is_same_v<T, f16> ? 0x3c003c00 : 0x3f803f80;
  mma_m16n8k16<T>(totals, a, kOnes, kOnes);
}

// Whether the lane's part of some such tiles holds no NaN and no infinity.
template <typename T, int kTiles>
JAX_OPS_DEVICE bool are_finite(const uint32_t (&a)[kTiles][1][4]) {
  uint32_t zeros[2] = {};
  JAX_OPS_UNROLL
  for (int i = 0; i < 4 * kTiles; ++i) {
#define JAX_OPS_ADD(type) \
  asm("fma.rn." type " %0, %1, %2, %0;" : "+r"(zeros[i % 2]) : "r"(a[i / 4][0][i % 4]), "r"(0))
    if constexpr (std::is_same_v<T, f16>) JAX_OPS_ADD("f16x2");
    if constexpr (std::is_same_v<T, bf16>) JAX_OPS_ADD("bf16x2");
#undef JAX_OPS_ADD
  }
  return (zeros[0] | zeros[1]) == 0;
}

// One warp's product of 16 rows and 8 columns, over 8 TF32 terms. With g = lane / 4 and
// q = lane % 4, a lane gives terms q and q + 4 of rows g and g + 8 and of column g. It adds to the
// sums of columns 2 * q and 2 * q + 1 in those rows.
JAX_OPS_DEVICE void mma_m16n8k8(float* upper_sums, float* lower_sums, const uint32_t* upper,
                                const uint32_t* lower, const uint32_t* column) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(upper_sums[0]), "+f"(upper_sums[1]), "+f"(lower_sums[0]), "+f"(lower_sums[1])
      : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(column[0]), "r"(column[1]));
}

// multiply<T, N, kTransposed>(sums, a, b, lines, step) adds to `sums` a few steps of a x b, each
// over 32 bytes of reduction index, from `step` on. Four adjacent warps call it together, with one
// `b`.
//
// A warp's `a` is tiles of 16 rows. With g = lane / 4 and q = lane % 4, a[step][tile][i] is word
// q + 4 * (i / 2) of row g + 8 * (i % 2), and sums[tile][4 * j + i] is column 8 * j + 2 * q + i % 2
// of row g + 8 * (i / 2).
//
// `b` is panels in shared memory, aligned to 1,024 bytes. Their `lines` are its N columns or, if
// kTransposed, its reduction indices.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL

#define JAX_OPS_LIST8 "%5, %6, %7, %8"
#define JAX_OPS_LIST16 JAX_OPS_LIST8 ", %9, %10, %11, %12"
#define JAX_OPS_LIST32 JAX_OPS_LIST16 ", %13, %14, %15, %16, %17, %18, %19, %20"
#define JAX_OPS_LIST48 JAX_OPS_LIST32 ", %21, %22, %23, %24, %25, %26, %27, %28"
#define JAX_OPS_LIST64 JAX_OPS_LIST48 ", %29, %30, %31, %32, %33, %34, %35, %36"
#define JAX_OPS_LIST80 JAX_OPS_LIST64 ", %37, %38, %39, %40, %41, %42, %43, %44"
#define JAX_OPS_LIST96 JAX_OPS_LIST80 ", %45, %46, %47, %48, %49, %50, %51, %52"
#define JAX_OPS_LIST112 JAX_OPS_LIST96 ", %53, %54, %55, %56, %57, %58, %59, %60"
#define JAX_OPS_LIST128 JAX_OPS_LIST112 ", %61, %62, %63, %64, %65, %66, %67, %68"
#define JAX_OPS_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define JAX_OPS_EIGHT(i) JAX_OPS_FOUR(i), JAX_OPS_FOUR(i + 4)
#define JAX_OPS_SUMS8 JAX_OPS_FOUR(0)
#define JAX_OPS_SUMS16 JAX_OPS_EIGHT(0)
#define JAX_OPS_SUMS32 JAX_OPS_SUMS16, JAX_OPS_EIGHT(8)
#define JAX_OPS_SUMS48 JAX_OPS_SUMS32, JAX_OPS_EIGHT(16)
#define JAX_OPS_SUMS64 JAX_OPS_SUMS48, JAX_OPS_EIGHT(24)
#define JAX_OPS_SUMS96 JAX_OPS_SUMS64, JAX_OPS_EIGHT(32), JAX_OPS_EIGHT(40)
#define JAX_OPS_SUMS128 JAX_OPS_SUMS96, JAX_OPS_EIGHT(48), JAX_OPS_EIGHT(56)
// The inputs are listed as outputs, so that their numbers are the same for every N.
#define JAX_OPS_WGMMA(n, types, options)                                         \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n types " {" JAX_OPS_LIST##n \
               "}, {%0, %1, %2, %3}, %4, 1, 1, 1" options ";"                    \
               : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b), JAX_OPS_SUMS##n)
#define JAX_OPS_HALF(n, type)                            \
  if constexpr (std::is_same_v<T, type> && kTransposed)  \
    JAX_OPS_WGMMA(n, "k16.f32." #type "." #type, ", 1"); \
  if constexpr (std::is_same_v<T, type> && !kTransposed) \
  JAX_OPS_WGMMA(n, "k16.f32." #type "." #type, ", 0")
#define JAX_OPS_WIDTH(n)                                                              \
  if constexpr (N == n) {                                                             \
    if constexpr (std::is_same_v<T, float>) JAX_OPS_WGMMA(n, "k8.f32.tf32.tf32", ""); \
    JAX_OPS_HALF(n, f16);                                                             \
    JAX_OPS_HALF(n, bf16);                                                            \
  }

template <typename T, int N, bool kTransposed>
JAX_OPS_DEVICE void multiply_tile(float (&d)[N / 2], uint32_t (&a)[4], uint64_t b) {
  static_assert(N == 8 || N == 16 || N == 32 || N == 48 || N == 64 || N == 96 || N == 128);
  JAX_OPS_WIDTH(8);
  JAX_OPS_WIDTH(16);
  JAX_OPS_WIDTH(32);
  JAX_OPS_WIDTH(48);
  JAX_OPS_WIDTH(64);
  JAX_OPS_WIDTH(96);
  JAX_OPS_WIDTH(128);
}

// Keeps the compiler from moving the sums across a fence or a wait. ptxas would add fences.
template <int kTiles, int kCount>
JAX_OPS_DEVICE void pin(float (&sums)[kTiles][kCount]) {
  JAX_OPS_UNROLL
  for (int i = 0; i < kTiles * kCount; ++i) asm volatile("" : "+f"(sums[i / kCount][i % kCount]));
}

// Nothing may touch `a` or `sums` until the products are done, so other warps fill the wait.
template <typename T, int N, bool kTransposed, int kSteps, int kTiles>
JAX_OPS_DEVICE void multiply(float (&sums)[kTiles][N / 2], uint32_t (&a)[kSteps][kTiles][4],
                             const void* b, int lines, int step) {
  // A descriptor has the address, the distance between panels and that between eight lines, in
  // units of 16 bytes, and then the kind of swizzle.
  const uint32_t origin = (kTransposed ? lines * 8 : 1) << 16 | (shared_address(b) >> 4 & 0x3fff);
  constexpr uint64_t kFixed = uint64_t{1} << 62 | uint64_t{64} << 32;
  JAX_OPS_UNROLL
  for (int i = 0; i < 4 * kTiles * kSteps; ++i)
    asm volatile("" : "+r"(a[i / 4 / kTiles][i / 4 % kTiles][i % 4]));
  pin(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  JAX_OPS_UNROLL
  for (int i = 0; i < kSteps * kTiles; ++i) {
    const uint32_t at = step + i / kTiles,
                   offset = kTransposed ? at * 128 : at / 4 * (N * 8 - 8) + at * 2;
    multiply_tile<T, N, kTransposed>(sums[i % kTiles], a[i / kTiles][i % kTiles],
                                     kFixed | (origin + offset));
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(sums);
}

#else

template <typename T, int N, bool kTransposed, int kTiles>
JAX_OPS_DEVICE void multiply_step(float (&sums)[kTiles][N / 2], uint32_t (&a)[kTiles][4],
                                  const char* b, int lines, int step) {
  const int lane = thread_index() % kWarp, half = 2 * step + lane / 8 % 2,
            second = N > 8 ? lane / 16 : 0;
  uint32_t words[4];
  JAX_OPS_UNROLL
  for (int j = 0; j < N / 8; ++j) {
    // Eight lines on, the swizzle repeats, so one address serves all.
    const char* from = kTransposed ? b + panel_offset(lines, 8 * half + lane % 8, 16 * (j + second))
                                   : b + panel_offset(lines, 8 * second + lane % 8, 16 * half) +
                                         8 * j * kPanelLineBytes;
    if (j % 2 == 0) ldmatrix<kTransposed>(from, words);
    JAX_OPS_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      float* d = sums[tile] + 4 * j;
      const uint32_t* column = words + j % 2 * 2;
      if constexpr (std::is_same_v<T, float>) {
        const uint32_t upper[] = {a[tile][0], a[tile][2]}, lower[] = {a[tile][1], a[tile][3]};
        mma_m16n8k8(d, d + 2, upper, lower, column);
      } else {
        mma_m16n8k16<T>(d, a[tile], column[0], column[1]);
      }
    }
  }
}

template <typename T, int N, bool kTransposed, int kSteps, int kTiles>
JAX_OPS_DEVICE void multiply(float (&sums)[kTiles][N / 2], uint32_t (&a)[kSteps][kTiles][4],
                             const void* b, int lines, int step) {
  JAX_OPS_UNROLL
  for (int i = 0; i < kSteps; ++i)
    multiply_step<T, N, kTransposed>(sums, a[i], static_cast<const char*>(b), lines, step + i);
}

#endif

}  // namespace jax_ops::device
