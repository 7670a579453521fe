// The host twin of xla_ext/device/boxes.cuh.
#pragma once

#include <map>
#include <utility>

#include "device/hopper.cuh"

namespace jax_ops::device {

using TensorMap = Boxes;

inline TensorMap make_tensor_map(const Boxes& boxes) {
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

// Calls visit(a vector of the box, its place in the array or null).
template <typename Visit>
void each_vector(const void* box, const TensorMap& map, std::array<int64_t, 4> corner,
                 Visit visit) {
  expect_offset(box, map.swizzled ? 8 * kPanelLineBytes : 128);
  for (int64_t i = 0; i < map.lines; ++i) {
    for (int byte = 0; byte < map.line_bytes; byte += kVectorBytes) {
      const int64_t at[] = {corner[0] * (kVectorBytes >> map.rounded) + byte, corner[1] + i,
                            corner[2], corner[3]};
      bool exists = true;
      uint64_t offset = at[0];
      for (int axis = 0; axis < 4; ++axis) exists &= uint64_t(at[axis]) < map.extents[axis];
      for (int axis = 1; axis < 4; ++axis) offset += at[axis] * map.strides[axis - 1];
      visit(static_cast<char*>(const_cast<void*>(box)) + i * map.line_bytes +
                (map.swizzled ? byte ^ i % 8 * kVectorBytes : byte),
            exists ? static_cast<char*>(map.data) + offset : nullptr);
    }
  }
}

inline void tma_prefetch(const TensorMap&, int, int, int, int) { expect_hopper(); }

// A store lands when its thread waits for it, and its source may not change before that.
inline void begin_store(void* to, const void* from) {
  emulator::Copy copy{to, kVectorBytes};
  copy.source = from, read<kVectorBytes>(from, copy.words);
  emulator::copies().push_back(copy);
}

inline void tma_store(const void* from, const TensorMap& map, int vector, int line, int plane,
                      int volume) {
  if (vector < 0 || line < 0) emulator::fault("a store that begins before its array");
  each_vector(from, map, {vector, line, plane, volume}, [](const char* staged, char* to) {
    if (to) begin_store(to, staged);
  });
}

inline void bulk_store(void* to, const void* from, int bytes) {
  for (int byte = 0; byte < bytes; byte += kVectorBytes)
    begin_store(static_cast<char*>(to) + byte, static_cast<const char*>(from) + byte);
}

inline void await_stores() {
  for (const emulator::Copy& copy : std::exchange(emulator::copies(), {})) {
    if (std::memcmp(copy.source, copy.words, copy.bytes))
      emulator::fault("shared memory changed while a store read it");
    write<kVectorBytes>(copy.to, copy.words);
  }
}

// A destination holds NaN until some thread has waited for its round.
class Mbarrier {
 public:
  void prepare(int threads = 1) {
    expect_hopper();
    expect_offset(this, sizeof(uint64_t));
    rounds_ = 0, state() = {threads, threads};
  }

  void arrive() {
    if (emulator::open_wgmmas()) emulator::fault("a stage was given up while a product read it");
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

  void tma_load(void* to, const TensorMap& map, int vector, int line, int plane, int volume) {
    each_vector(to, map, {vector, line, plane, volume},
                [&](char* staged, const char* from) { start(staged, from, map.rounded); });
  }

  void bulk_load(void* to, const void* from, int bytes) {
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

  void start(char* to, const char* from, bool rounded = false) {
    emulator::Copy copy = begin_copy<kVectorBytes>(to, from, from);
    for (int i = 0; i < 4 && rounded; ++i) copy.words[i] = round_tf32(copy.words[i]);
    state().under_way.push_back(copy);
    state().owed -= kVectorBytes;
    settle();
  }

  alignas(8) int rounds_;
};

}  // namespace jax_ops::device
