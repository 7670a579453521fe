#pragma once

#include "base/slabs.h"
#include "device/runtime.h"

namespace jax_ops::broadcast {

inline constexpr int kThreads = 256;

// The output is cut into 16-byte vectors. A thread writes `repeats` of them, `spacing` apart.
struct Plan {
  device::Grid grid;
  int word_bytes;
  int repeats;
  bool periodic;  // all of a thread's vectors are equal
  int64_t words;
  Divider spacing;
  Layout layout;
  std::optional<Slabs> slabs;  // if so, they replace all that follows word_bytes
};

Plan make_plan(Shape source, Shape target, int element_bytes, device::Gpu);

void launch(device::Stream stream, const Plan& plan, const void* x, void* y);

}  // namespace jax_ops::broadcast
