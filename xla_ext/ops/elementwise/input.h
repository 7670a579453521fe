// What the elementwise operators share on the host.
#pragma once

#include "base/layout.h"
#include "device/runtime.h"

namespace jax_ops::elementwise {

inline constexpr int kThreads = 256;

// An operand, as broadcast to the result.
struct Input {
  const void* data = nullptr;  // null for a constant
  uint64_t constant = 0;       // the bits of one element
  bool absent = false;         // no bound: the constant is the type's extreme, and never a tie
  bool whole = false;          // has the result's shape, so the layout is not needed
  Layout layout;

  static Input of(const char* name, const void* data, Shape shape, Shape result) {
    require(shape.broadcasts_to(result), name, " ", shape, " does not broadcast to ", result);
    return {.data = data,
            .whole = shape.elements() == result.elements(),
            .layout = Layout::broadcast(shape, result)};
  }
};

constexpr device::Grid grid_for(int64_t bytes) {
  return {ceil_div(bytes, kThreads * kVectorBytes), kThreads};
}

}  // namespace jax_ops::elementwise
