// A snake that no convolution's kernel takes in. XLA's own is several times slower.
#pragma once

#include "ops/elementwise/input.h"
#include "ops/reduce/plan.h"

namespace jax_ops::snake {

struct Inputs {
  const void* x;
  elementwise::Input alpha;  // float32
  const void* beta;          // like alpha
};

// `skip` is added to dx. Either may be null.
struct Cotangents {
  const void *dy, *skip;
  void* dx;
};

void launch_forward(device::Stream stream, Type type, int64_t elements, const Inputs& inputs,
                    void* y);

void launch_backward(device::Stream stream, Type type, const reduce::Plan& plan,
                     const Inputs& inputs, const Cotangents& cotangents,
                     const reduce::SumPair& sums);

}  // namespace jax_ops::snake
