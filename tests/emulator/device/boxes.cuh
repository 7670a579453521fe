// The host twin of xla_ext/device/boxes.cuh.
#pragma once

#include <map>
#include <utility>

#include "device/hopper.cuh"

namespace jax_ops::device {

using BoxMap = Boxes;

inline BoxMap make_map(const Boxes& boxes) {
  bool valid = reinterpret_cast<uintptr_t>(boxes.data) % kVectorBytes == 0;
  for (uint64_t stride : boxes.strides) valid &= stride % kVectorBytes == 0 && stride >> 40 == 0;
  for (uint64_t extent : boxes.extents) valid &= extent > 0 && extent >> 32 == 0;
  valid &= boxes.extents[0] % kVectorBytes == 0;
  valid &= boxes.line_bytes > 0 && boxes.line_bytes % kVectorBytes == 0;
  valid &= boxes.lines > 0 && boxes.lines <= Boxes::kMaxLines;
  valid &= boxes.swizzled ? boxes.line_bytes == kPanelLineBytes
                          : boxes.line_bytes <= Boxes::kMaxLineBytes;
  if (!valid) throw std::runtime_error("the driver would refuse these boxes");
  return boxes;
}

// A destination holds NaN until some thread has waited for its round.
class Arrivals {
 public:
  void prepare(int threads = 1) {
    expect_hopper();
    expect_offset(this, sizeof(uint64_t));
    rounds_ = 0, state() = {threads, threads};
  }

  void arrive() {
    if (emulator::open_products()) emulator::fault("a stage was given up while a product read it");
    if (state().missing-- == 0) emulator::fault("too many arrivals");
    settle();
  }

  void add_bytes(int bytes) { state().owed += bytes; }

  void arrive_after_copies() {
    for (const emulator::Copy& copy : std::exchange(emulator::copies(), {}))
      state().under_way.push_back(copy);
    arrive();
  }

  void expect(int bytes) { add_bytes(bytes), arrive(); }

  void copy_box(void* to, const BoxMap& map, int vector, int line, int plane, int volume) {
    expect_offset(to, map.swizzled ? 8 * kPanelLineBytes : 128);
    for (int64_t i = 0; i < map.lines; ++i) {
      for (int byte = 0; byte < map.line_bytes; byte += kVectorBytes) {
        const int64_t at[] = {int64_t{vector} * kVectorBytes + byte, line + i, plane, volume};
        bool exists = true;
        uint64_t offset = at[0];
        for (int axis = 0; axis < 4; ++axis) exists &= uint64_t(at[axis]) < map.extents[axis];
        for (int axis = 1; axis < 4; ++axis) offset += at[axis] * map.strides[axis - 1];
        start(static_cast<char*>(to) + i * map.line_bytes +
                  (map.swizzled ? byte ^ i % 8 * kVectorBytes : byte),
              exists ? static_cast<char*>(map.data) + offset : nullptr);
      }
    }
  }

  void copy_vectors(void* to, const void* from, int bytes) {
    for (int byte = 0; byte < bytes; byte += kVectorBytes)
      start(static_cast<char*>(to) + byte, static_cast<const char*>(from) + byte);
  }

  void await(int parity) {
    while (rounds_ % 2 == parity) emulator::await_change(rounds_);
    for (const emulator::Copy& copy : std::exchange(state().ended, {}))
      std::memcpy(copy.to, copy.words, copy.bytes);
  }

 private:
  struct State {
    int threads, missing, owed = 0;
    std::vector<emulator::Copy> under_way, ended;
  };

  State& state() {
    static std::map<std::pair<int, ptrdiff_t>, State> all;
    return all[{block_index() % emulator::place.cluster,
                reinterpret_cast<char*>(this) - shared<char>()}];
  }

  void settle() {
    State& now = state();
    if (now.missing || now.owed) return;
    if (!now.ended.empty()) emulator::fault("a round ended before anyone had waited for the last");
    now.missing = now.threads, now.ended.swap(now.under_way), ++rounds_;
  }

  void start(char* to, const char* from) {
    state().under_way.push_back(begin_copy<kVectorBytes>(to, from, from));
    state().owed -= kVectorBytes;
    settle();
  }

  alignas(8) int rounds_;
};

}  // namespace jax_ops::device
