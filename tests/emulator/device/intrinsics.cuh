// The host twin of xla_ext/device/intrinsics.cuh.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>
#include <typeinfo>
#include <vector>

#include "base/integer.h"
#include "base/types.h"
#include "scheduler.h"

namespace jax_ops::device {

inline int thread_index() { return emulator::place.thread; }
inline int thread_index_anew() { return thread_index(); }
inline int thread_count() { return emulator::place.threads; }
inline int block_index() { return emulator::place.block; }
inline void sync_block() { emulator::block_barrier(); }

template <typename T>
T* shared() {
  return static_cast<T*>(emulator::place.shared);
}

inline int lane_index() { return thread_index() % kWarp; }

// A shuffle reads only the low five bits of its lane, distance or mask.
inline int lane_bits(int operand) { return operand & (kWarp - 1); }

template <typename T>
T from_lane(T value, int lane) {
  return emulator::share_with_warp(value)[lane_bits(lane)];
}

template <typename T>
T from_lane_below(T value, int distance) {
  const int lane = lane_index() - lane_bits(distance);
  return from_lane(value, lane >= 0 ? lane : lane_index());
}

template <typename T>
T from_lane_above(T value, int distance) {
  const int lane = lane_index() + lane_bits(distance);
  return from_lane(value, lane < kWarp ? lane : lane_index());
}

template <typename T>
T from_lane_xor(T value, int mask) {
  return from_lane(value, lane_index() ^ mask);
}

inline bool any_lane(bool condition) {
  const bool* all = emulator::share_with_warp(condition);
  return std::memchr(all, 1, kWarp);
}

inline void expect_aligned(const void* address, int bytes) {
  emulator::count_access();
  if (reinterpret_cast<uintptr_t>(address) % bytes) emulator::fault("a misaligned access");
}

template <int kBytes>
void read(const void* from, uint32_t* words) {
  expect_aligned(from, kBytes);
  words[0] = 0;
  std::memcpy(words, from, kBytes);
}

template <int kBytes>
void write(void* to, const uint32_t* words) {
  expect_aligned(to, kBytes);
  std::memcpy(to, words, kBytes);
}

// It reads, so that AddressSanitizer checks the address.
inline void prefetch(const void* address) { (void)*static_cast<const volatile char*>(address); }

// Counted like a kernel, so that a test can see that it was reached.
struct Arrival;
inline int64_t* const arrivals = emulator::enrol(typeid(Arrival*).name());

inline bool arrives_last(int* counter, int blocks) {
  sync_block();
  if (thread_index() == 0) ++*counter, ++*arrivals;
  sync_block();
  return *counter == blocks;
}

inline void read_fresh(const void* from, uint32_t* words) { read<kVectorBytes>(from, words); }

template <int kBytes>
void read_if(bool condition, const void* from, uint32_t* words) {
  if (condition) read<kBytes>(from, words);
}

template <int kBytes>
void write_if(bool condition, void* to, const uint32_t* words) {
  if (condition) write<kBytes>(to, words);
}

template <int kBytes>
void read_shared(const void* from, uint32_t* words) {
  read<kBytes>(from, words);
}

template <int kBytes>
void write_shared(void* to, const uint32_t* words) {
  write<kBytes>(to, words);
}

template <typename T>
T keep(T value) {
  return value;
}

template <typename T>
T* advanced(T* pointer, int64_t bytes) {
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(pointer) + bytes);
}

inline uint32_t funnel_right(uint32_t low, uint32_t high, int shift) {
  return (uint64_t{high} << 32 | low) >> shift % 32;
}

inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t picked = 0;
  for (int i = 0; i < 4; ++i) {
    picked |= ((uint64_t{high} << 32 | low) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  }
  return picked;
}

inline float as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t as_bits(float value) { return std::bit_cast<uint32_t>(value); }
inline double as_float(uint64_t bits) { return std::bit_cast<double>(bits); }
inline uint64_t as_bits(double value) { return std::bit_cast<uint64_t>(value); }

// The host converts in software, several times slower.
inline const std::vector<float> kWidened = [] {
  std::vector<float> table(1 << 16);
  for (int bits = 0; bits < 1 << 16; ++bits) table[bits] = std::bit_cast<_Float16>(uint16_t(bits));
  return table;
}();

inline float widen_f16(uint16_t bits) { return kWidened[bits]; }

template <typename T>
uint32_t round_one(float value) {
  if (std::is_same_v<T, f16>) return std::bit_cast<uint16_t>(static_cast<_Float16>(value));
  const uint32_t bits = as_bits(value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <typename T>
uint32_t round_pair(float low, float high) {
  return round_one<T>(high) << 16 | round_one<T>(low);
}

inline uint16_t round_down_f16(float value) {
  const uint16_t nearest = round_one<f16>(value);
  return widen_f16(nearest) > value ? nearest + (value < 0 ? 1 : -1) : nearest;
}

inline float max_or_nan(float a, float b) {
  return a > b || std::isnan(a) || (a == b && std::signbit(b)) ? a : b;
}

inline float min_or_nan(float a, float b) {
  return a < b || std::isnan(a) || (a == b && std::signbit(a)) ? a : b;
}

inline float fma_down(float a, float b, float c) { return emulator::fma_down(a, b, c); }
inline double fma_down(double a, double b, double c) { return emulator::fma_down(a, b, c); }

inline float fast_exp(float x) { return std::exp(x); }
inline float fast_reciprocal(float x) { return 1 / x; }
inline float fast_sin(float x) { return std::sin(x); }

}  // namespace jax_ops::device
