// What only Hopper has, but for its copy engine and its products.
// The host twin is tests/emulator/device/hopper.cuh.
#pragma once

#include "device/launch.cuh"
#include "device/matrix.cuh"

namespace jax_ops::device {

#ifndef JAX_OPS_SM90A
#error "A Hopper would trap in this file's kernels. Declare the family's kArch in its plan.h."
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define JAX_OPS_HOPPER(...) asm volatile(__VA_ARGS__ : "memory")
#else
#define JAX_OPS_HOPPER(...) __trap()
#endif

// The copy engine and the tensor cores then see the shared memory that this thread sees.
JAX_OPS_DEVICE void fence_proxy_async() { JAX_OPS_HOPPER("fence.proxy.async.shared::cta;" ::); }

// Four adjacent warps give up registers together, or wait until others have and take them.
template <int kKept>
JAX_OPS_DEVICE void give_registers() {
  JAX_OPS_HOPPER("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kKept));
}

template <int kWanted>
JAX_OPS_DEVICE void take_registers() {
  JAX_OPS_HOPPER("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kWanted));
}

// The inverse of `ldmatrix`.
template <bool kTransposed>
JAX_OPS_DEVICE void stmatrix(void* row, const uint32_t (&words)[4]) {
#define JAX_OPS_WRITE(option)                                                      \
  JAX_OPS_HOPPER("stmatrix.sync.aligned.m8n8.x4" option                            \
                 ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)), \
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]))
  if constexpr (kTransposed) JAX_OPS_WRITE(".trans");
  if constexpr (!kTransposed) JAX_OPS_WRITE("");
#undef JAX_OPS_WRITE
}

// The same for four pairs that it rounds to T. If it were given them
// rounded, the compiler would round all of a thread's sums ahead of a loop, and run out of
// registers.
template <typename T, bool kTransposed>
JAX_OPS_DEVICE void stmatrix_rounded(void* row, const float* pairs) {
#define JAX_OPS_WRITE(type, option)                                                             \
  if constexpr (std::is_same_v<T, type>)                                                        \
  JAX_OPS_HOPPER(                                                                               \
      "{.reg .b32 a, b, c, d;"                                                                  \
      "cvt.rn." #type "x2.f32 a, %2, %1; cvt.rn." #type                                         \
      "x2.f32 b, %4, %3;"                                                                       \
      "cvt.rn." #type "x2.f32 c, %6, %5; cvt.rn." #type                                         \
      "x2.f32 d, %8, %7;"                                                                       \
      "stmatrix.sync.aligned.m8n8.x4" option                                                    \
      ".shared.b16 [%0], {a, b, c, d};}" ::"r"(shared_address(row)),                            \
      "f"(pairs[0]), "f"(pairs[1]), "f"(pairs[2]), "f"(pairs[3]), "f"(pairs[4]), "f"(pairs[5]), \
      "f"(pairs[6]), "f"(pairs[7]))
  if constexpr (kTransposed) {
    JAX_OPS_WRITE(f16, ".trans");
    JAX_OPS_WRITE(bf16, ".trans");
  } else {
    JAX_OPS_WRITE(f16, "");
    JAX_OPS_WRITE(bf16, "");
  }
#undef JAX_OPS_WRITE
}

// Starts a `multiply` whose `b` is strips, which begin `lines` vectors apart and need only a
// vector's alignment. A strip has a vector of reduction indices for each of the N columns or, if
// kTransposed, a vector of columns for each reduction index. Until it has been awaited, nothing may
// change `a` or `b`, and only other products may touch `sums`.
template <typename T, int N, bool kTransposed, int kSteps, int kTiles>
JAX_OPS_DEVICE void wgmma_async(float (&sums)[kTiles][N / 2], uint32_t (&a)[kSteps][kTiles][4],
                                const void* b, int lines, int step) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // With no swizzle, a descriptor's distances are to the next reduction indices and the next
  // columns.
  const uint32_t origin = (kTransposed ? 8 : lines) << 16 | (shared_address(b) >> 4 & 0x3fff);
  const uint64_t fixed = uint64_t(kTransposed ? lines : 8) << 32;
  JAX_OPS_UNROLL
  for (int i = 0; i < 4 * kTiles * kSteps; ++i)
    asm volatile("" : "+r"(a[i / 4 / kTiles][i / 4 % kTiles][i % 4]));
  pin(sums);
  JAX_OPS_HOPPER("wgmma.fence.sync.aligned;" ::);
  JAX_OPS_UNROLL
  for (int i = 0; i < kSteps * kTiles; ++i) {
    multiply_tile<T, N, kTransposed>(
        sums[i % kTiles], a[i / kTiles][i % kTiles],
        fixed | (origin + (step + i / kTiles) * (kTransposed ? 16 : 2 * lines)));
  }
#endif
  JAX_OPS_HOPPER("wgmma.commit_group.sync.aligned;" ::);
}

// The same for 16-bit strips `a`, with a vector for each of the four warps' rows. Step i begins at
// vector `a_vectors[i]` of them.
template <typename T, int N, int kSteps>
JAX_OPS_DEVICE void wgmma_async_shared(float (&sums)[1][N / 2], const void* a, int a_lines,
                                       const int* a_vectors, const void* b, int b_lines, int step) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// The sums' operand numbers begin at 5, so five places are taken up before them.
#define JAX_OPS_SHARED(n, type, rows, columns)                                                   \
  if constexpr (N == n && std::is_same_v<T, type>)                                               \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." #type "." #type                 \
               " {" JAX_OPS_LIST##n "}, %" #rows ", %" #columns ", 1, 1, 1, 0, 0;"               \
               : "=r"(spare[0]), "=r"(spare[1]), "=r"(spare[2]), "=r"(spare[3]), "=r"(spare[4]), \
                 JAX_OPS_SUMS##n                                                                 \
               : "l"(kFixed | (first_a + a_vectors[step])),                                      \
                 "l"(kFixed | (first_b + 2 * step * b_lines)))
#define JAX_OPS_EITHER(n, rows, columns) \
  JAX_OPS_SHARED(n, f16, rows, columns); \
  JAX_OPS_SHARED(n, bf16, rows, columns)
  static_assert(N == 16 || N == 32 || N == 48 || N == 64);
  constexpr uint64_t kFixed = uint64_t{8} << 32;
  const uint32_t first_a = a_lines << 16 | (shared_address(a) >> 4 & 0x3fff),
                 first_b = b_lines << 16 | (shared_address(b) >> 4 & 0x3fff);
  float (&d)[N / 2] = sums[0];
  uint32_t spare[5];
  pin(sums);
  JAX_OPS_HOPPER("wgmma.fence.sync.aligned;" ::);
  JAX_OPS_UNROLL
  for (int i = 0; i < kSteps; ++i, ++step) {
    JAX_OPS_EITHER(16, 13, 14);
    JAX_OPS_EITHER(32, 21, 22);
    JAX_OPS_EITHER(48, 29, 30);
    JAX_OPS_EITHER(64, 37, 38);
  }
#undef JAX_OPS_EITHER
#undef JAX_OPS_SHARED
#endif
  JAX_OPS_HOPPER("wgmma.commit_group.sync.aligned;" ::);
}

// Waits for all but the last kPending. The four warps must all do so, at the same place.
template <int kPending, int kTiles, int kSums>
JAX_OPS_DEVICE void wgmma_wait(float (&sums)[kTiles][kSums]) {
  JAX_OPS_HOPPER("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending));
  if constexpr (kPending == 0) {
    JAX_OPS_UNROLL
    for (int i = 0; i < kTiles * kSums; ++i) asm volatile("" : "+f"(sums[i / kSums][i % kSums]));
  }
}

// Barrier `index`, below 15, for whole warps that may reach it at different places in the code, as
// they may not with `sync_block`.
JAX_OPS_DEVICE void sync_some(int index, int threads) {
  JAX_OPS_HOPPER("barrier.sync %0, %1;" ::"r"(index + 1), "r"(threads));
}

// A barrier for every thread of the grid's cluster.
JAX_OPS_DEVICE void sync_cluster() {
  JAX_OPS_HOPPER("barrier.cluster.arrive; barrier.cluster.wait;" ::);
}

// The same place in the shared memory of the cluster's block `rank`, which must be running while
// it is used.
template <typename T>
JAX_OPS_DEVICE T* in_block(int rank, T* own) {
  JAX_OPS_HOPPER("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(rank));
  return own;
}

}  // namespace jax_ops::device
