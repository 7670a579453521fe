// Moves adjacent elements between global and shared memory in aligned vectors, wherever they begin.
// A buffer begins at a vector, and has the room that span_room gives.
#pragma once

#include "device/matrix.cuh"
#include "device/pack.cuh"

namespace jax_ops {

// The threads that move a span: at least a warp, and by default the block.
struct Team {
  int lane = device::thread_index(), size = device::thread_count();
};

// Where in `buffer` the span that begins at `first` does, so that both are aligned alike.
template <typename T>
JAX_OPS_DEVICE T* staged_at(T* buffer, const T* first) {
  return buffer + reinterpret_cast<uintptr_t>(first) % kVectorBytes / sizeof(T);
}

// Starts the copy. It may bring neighbours along, but nothing from `end` on.
template <typename T>
JAX_OPS_DEVICE void load_span(T* buffer, const T* first, int count, const T* end, Team team = {}) {
  constexpr int V = kVectorOf<T>;
  const int early = staged_at(buffer, first) - buffer;
  const T* from = first - early;
  const int whole = least<int64_t>(early + count + V - 1, end - from) & -V;
  JAX_OPS_ROLLED
  for (int i = team.lane * V; i < whole; i += team.size * V)
    device::cp_async<kVectorBytes>(buffer + i, from + i, true);
  const int rest = whole + team.lane;
  if (rest < early + count) Pack<T, 1>::load(from + rest).store_shared(buffer + rest);
}

JAX_OPS_DEVICE void await_spans() {
  device::cp_async_commit();
  device::cp_async_wait(0);
  device::sync_block();
}

template <typename T>
JAX_OPS_DEVICE void store_span(T* buffer, T* first, int count, Team team = {}) {
  constexpr int V = kVectorOf<T>;
  const T* from = staged_at(buffer, first);
  const int head = least<int>((buffer - from) & (V - 1), count), whole = (count - head) & -V;
  JAX_OPS_ROLLED
  for (int i = team.lane * V; i < whole; i += team.size * V)
    Pack<T, V>::load_shared(from + head + i).store(first + head + i);
  const int edge = team.lane + (team.lane < head ? 0 : whole);
  if (edge < count) Pack<T, 1>::load_shared(from + edge).store(first + edge);
}

}  // namespace jax_ops
