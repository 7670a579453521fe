// The host twin of xla_ext/device/hopper.cuh.
#pragma once

#include <algorithm>

#include "device/launch.cuh"
#include "device/matrix.cuh"

namespace jax_ops::device {

inline void expect_hopper() {
  if (!emulator::gpu.is_hopper) emulator::fault("an instruction that this GPU does not have");
}

inline void fence_proxy_async() { expect_hopper(); }

template <int kKept>
void give_registers() {
  expect_hopper(), emulator::hold_registers(kKept);
}

template <int kWanted>
void take_registers() {
  expect_hopper(), emulator::hold_registers(kWanted);
}

template <bool kTransposed>
void stmatrix(void* row, const uint32_t (&words)[4]) {
  const auto* lanes = emulator::share_with_warp(std::to_array(words));
  const int matrix = lane_index() / 8, own = lane_index() % 8;
  uint16_t elements[8];
  for (int i = 0; i < 8; ++i) {
    const int g = kTransposed ? i : own, column = kTransposed ? own : i;
    elements[i] = lanes[4 * g + column / 2][matrix] >> column % 2 * 16;
  }
  expect_aligned(row, sizeof(elements));
  std::memcpy(row, elements, sizeof(elements));
}

template <typename T, bool kTransposed>
void stmatrix_rounded(void* row, const float* pairs) {
  uint32_t words[4];
  for (int i = 0; i < 4; ++i) words[i] = round_pair<T>(pairs[2 * i], pairs[2 * i + 1]);
  stmatrix<kTransposed>(row, words);
}

constexpr uint32_t strip_offset(uint32_t lines, uint32_t line, uint32_t byte) {
  return (byte / kVectorBytes * lines + line) * kVectorBytes + byte % kVectorBytes;
}

template <typename T, int N, bool kTransposed, int kSteps, int kTiles>
void wgmma_async(float (&sums)[kTiles][N / 2], uint32_t (&a)[kSteps][kTiles][4], const void* b,
                 int lines, int step) {
  expect_offset(b, kVectorBytes);
  ++emulator::open_wgmmas(), emulator::take_warpgroup_step(emulator::WarpgroupStep::kStart);
  for (int i = 0; i < kSteps * kTiles; ++i) {
    multiply_tile<T, kTransposed, strip_offset>(sums[i % kTiles], a[i / kTiles][i % kTiles],
                                                static_cast<const char*>(b), lines,
                                                step + i / kTiles, N);
  }
}

template <typename T, int N, int kSteps>
void wgmma_async_shared(float (&sums)[1][N / 2], const void* a, int a_lines, const int* a_vectors,
                        const void* b, int b_lines, int step) {
  expect_offset(a, kVectorBytes), expect_offset(b, kVectorBytes);
  ++emulator::open_wgmmas(), emulator::take_warpgroup_step(emulator::WarpgroupStep::kStart);
  const int row = thread_index() / kWarp % 4 * 16 + lane_index() % 16;
  for (const int end = step + kSteps; step < end; ++step) {
    uint32_t words[4];
    ldmatrix<false>(static_cast<const char*>(a) +
                        (a_vectors[step] + lane_index() / 16 * a_lines + row) * kVectorBytes,
                    words);
    multiply_tile<T, false, strip_offset>(sums[0], words, static_cast<const char*>(b), b_lines,
                                          step, N);
  }
}

template <int kPending, typename Sums>
void wgmma_wait(Sums&) {
  emulator::take_warpgroup_step(emulator::WarpgroupStep::kAwait);
  emulator::open_wgmmas() = std::min(emulator::open_wgmmas(), kPending);
}

inline void sync_some(int index, int threads) { emulator::named_barrier(index, threads); }

inline void sync_cluster() { emulator::cluster_barrier(); }

// Counted like a kernel, so that a test can see that it was reached.
struct Exchange;
inline int64_t* const exchanges = emulator::enrol(typeid(Exchange*).name());

template <typename T>
T* in_block(int rank, T* own) {
  *exchanges += emulator::place.cluster > 1;
  return advanced(own, emulator::shared_of(rank) - shared<char>());
}

}  // namespace jax_ops::device
