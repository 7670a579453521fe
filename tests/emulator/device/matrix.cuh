// The host twin of xla_ext/device/matrix.cuh.
#pragma once

#include <array>

#include "device/intrinsics.cuh"

namespace jax_ops::device {

inline void expect_offset(const void* address, int alignment) {
  if ((static_cast<const char*>(address) - shared<char>()) % alignment)
    emulator::fault("a misaligned tile");
}

inline void sync_warp() { emulator::share_with_warp(false); }

// The destination holds NaN until the copy has been waited for.
template <int kBytes>
emulator::Copy begin_copy(void* to, const void* from, bool exists) {
  emulator::Copy copy{to, kBytes};
  if (exists) read<kBytes>(from, copy.words);
  expect_aligned(to, kBytes);
  std::memset(to, 0xff, kBytes);
  return copy;
}

template <int kBytes>
void cp_async(void* to, const void* from, bool exists) {
  emulator::copies().push_back(begin_copy<kBytes>(to, from, exists));
}

template <int kBytes>
void cp_async_if(bool condition, void* to, const void* from, bool exists) {
  if (condition) cp_async<kBytes>(to, from, exists);
}

inline void cp_async_commit() {
  for (emulator::Copy& copy : emulator::copies()) ++copy.commits;
}

inline void fence_mma() {}

inline void cp_async_wait(int pending) {
  std::erase_if(emulator::copies(), [&](const emulator::Copy& copy) {
    if (copy.commits > pending) std::memcpy(copy.to, copy.words, copy.bytes);
    return copy.commits > pending;
  });
}

template <bool kTransposed>
void ldmatrix(const void* row, uint32_t (&words)[4]) {
  std::array<uint16_t, 8> mine;
  expect_aligned(row, sizeof(mine));
  std::memcpy(mine.data(), row, sizeof(mine));
  const auto* rows = emulator::share_with_warp(mine);
  const int g = lane_index() / 4, pair = lane_index() % 4 * 2;
  for (int i = 0; i < 4; ++i, rows += 8) {
    const auto at = [&](int c) -> uint32_t { return kTransposed ? rows[c][g] : rows[g][c]; };
    words[i] = at(pair + 1) << 16 | at(pair);
  }
}

inline uint32_t round_tf32(uint32_t bits) {
  return std::isnan(as_float(bits)) ? 0x7fffe000 : (bits + 0x1000) & ~0x1fffu;
}

template <typename T>
[[gnu::always_inline]] inline float tensor_element(const void* from) {
  std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t> stored;
  std::memcpy(&stored, from, sizeof(T));
  const uint32_t bits = stored;
  if (std::is_same_v<T, f16>) return widen_f16(bits);
  return as_float(std::is_same_v<T, bf16> ? bits << 16 : bits & ~0x1fffu);
}

template <typename T>
[[gnu::noinline]] void mma_m16n8k16(float* sums, const uint32_t (&a)[4], uint32_t low,
                                    uint32_t high) {
  const auto* lanes = emulator::share_with_warp(std::array{a[0], a[2], a[1], a[3], low, high});
  if (emulator::sampled_accesses) return;
  emulator::work += 64;
  for (int k = 0; k < 16; ++k) {
    const auto term = [&](int line, int first) {
      return tensor_element<T>(
          reinterpret_cast<const T*>(&lanes[4 * line + k / 2 % 4][first + k / 8]) + k % 2);
    };
    const float rows[] = {term(lane_index() / 4, 0), term(lane_index() / 4, 2)};
    for (int column = 0; column < 2; ++column) {
      const float factor = term(lane_index() % 4 * 2 + column, 4);
      sums[column] += rows[0] * factor, sums[column + 2] += rows[1] * factor;
    }
  }
}

template <typename T>
void add_rows(float (&totals)[4], const uint32_t (&a)[4]) {
  constexpr uint32_t kOnes = std::is_same_v<T, f16> ? 0x3c003c00 : 0x3f803f80;
  mma_m16n8k16<T>(totals, a, kOnes, kOnes);
}

template <typename T, int kTiles>
bool are_finite(const uint32_t (&a)[kTiles][1][4]) {
  for (int i = 0; i < 8 * kTiles; ++i) {
    emulator::count_access();
    if (!std::isfinite(tensor_element<T>(reinterpret_cast<const T*>(a) + i))) return false;
  }
  return true;
}

[[gnu::noinline]] inline void mma_m16n8k8(float* upper_sums, float* lower_sums,
                                          const uint32_t* upper, const uint32_t* lower,
                                          const uint32_t* column) {
  const auto* lanes = emulator::share_with_warp(
      std::array{upper[0], upper[1], lower[0], lower[1], column[0], column[1]});
  const auto term = [&](int line, int first, int k) {
    return as_float(lanes[4 * line + k % 4][first + k / 4] & ~0x1fffu);
  };
  for (int i = 0; i < 16; ++i) {
    const float factor = term(lane_index() % 4 * 2 + i % 2, 4, i / 2);
    upper_sums[i % 2] += term(lane_index() / 4, 0, i / 2) * factor;
    lower_sums[i % 2] += term(lane_index() / 4, 2, i / 2) * factor;
  }
}

template <typename T, bool kTransposed, auto offset>
[[gnu::noinline]] void multiply_tile(float* sums, const uint32_t (&a)[4], const char* b, int lines,
                                     int step, int columns) {
  constexpr int kDepth = 32 / sizeof(T);
  const auto* lanes = emulator::share_with_warp(std::to_array(a)) + lane_index() / 4 * 4;
  if (emulator::sampled_accesses) return;
  emulator::work += kDepth * (2 + columns / 4);
  float upper[kDepth], lower[kDepth];
  for (unsigned k = 0; k < kDepth; ++k) {
    const unsigned byte = k * sizeof(T);
    const auto* words =
        reinterpret_cast<const char*>(&lanes[byte / 4 % 4][byte / 16 * 2]) + byte % 4;
    upper[k] = tensor_element<T>(words), lower[k] = tensor_element<T>(words + 4);
  }
  for (int i = 0; i < columns / 4; ++i) {
    const int n = i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
    float *own = sums + i / 2 * 4 + i % 2, first = own[0], second = own[2];
    // A line is contiguous within each vector.
    constexpr int kRun = kTransposed ? 1 : kDepth / 2;
    for (int start = 0; start < kDepth; start += kRun) {
      const char* run = b + (kTransposed ? offset(lines, 16 * step + start, 2 * n)
                                         : offset(lines, n, 32 * step + start * sizeof(T)));
      for (int k = 0; k < kRun; ++k) {
        const float factor = tensor_element<T>(run + k * sizeof(T));
        first += upper[start + k] * factor, second += lower[start + k] * factor;
      }
    }
    own[0] = first, own[2] = second;
  }
}

template <typename T, int N, bool kTransposed, int kSteps, int kTiles>
void multiply(float (&sums)[kTiles][N / 2], uint32_t (&a)[kSteps][kTiles][4], const void* b,
              int lines, int step) {
  expect_offset(b, 8 * kPanelLineBytes);
  if (emulator::gpu.is_hopper) emulator::take_warpgroup_step(emulator::WarpgroupStep::kMultiply);
  for (int i = 0; i < kSteps * kTiles; ++i) {
    multiply_tile<T, kTransposed, panel_offset>(sums[i % kTiles], a[i / kTiles][i % kTiles],
                                                static_cast<const char*>(b), lines,
                                                step + i / kTiles, N);
  }
}

}  // namespace jax_ops::device
