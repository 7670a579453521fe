#pragma once

#include "ops/elementwise/input.h"
#include "ops/reduce/plan.h"

namespace jax_ops::clip {

using elementwise::Input;

struct Inputs {
  Input x, low, high;
  bool alike;          // both bounds are broadcast, and in the same way
  bool fixed = false;  // both are the same for all terms of a sum
};

// What the backward pass reads and writes at full size. Null results are skipped.
struct Cotangents {
  const void* dy;
  void *dx, *dlow, *dhigh;
};

void launch_forward(device::Stream stream, Type type, int64_t elements, const Inputs& inputs,
                    void* y);

void launch_backward(device::Stream stream, Type type, int64_t elements, const Inputs& inputs,
                     const Cotangents& cotangents);

// The same pass, which also sums the gradients of the bounds.
void launch_backward(device::Stream stream, Type type, const reduce::Plan& plan,
                     const Inputs& inputs, const Cotangents& cotangents,
                     const reduce::SumPair& sums);

}  // namespace jax_ops::clip
