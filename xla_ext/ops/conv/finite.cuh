// dy is zero where it does not exist, which hides any x there but a NaN or an infinity. So a
// gradient needs a mask only around those.
#pragma once

#include "base/portable.h"

namespace jax_ops {

// NaN unless value(0) to value(N - 1) are all finite. It costs one multiply-add for each.
template <int N, typename Value>
JAX_OPS_DEVICE float zero_if_finite(Value value) {
  float zero = 0;
  JAX_OPS_UNROLL
  for (int i = 0; i < N; ++i) zero += 0 * value(i);
  return zero;
}

}  // namespace jax_ops
