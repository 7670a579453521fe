// What the depthwise and the dense convolutions both describe.
#pragma once

#include <compare>

#include "base/integer.h"
#include "base/types.h"

namespace jax_ops {

// A backward pass is dgrad and wgrad at once. A step is one position, with the state after it.
enum class Pass { kFprop, kDgrad, kWgrad, kBackward, kStep };

struct Activation {
  // Exported programs store these numbers.
  enum Kind { kNone = 0, kSilu = 1, kRelu = 2, kGelu = 3, kGeluTanh = 4, kLeakyRelu = 5 };

  Kind kind;
  double slope;

  auto operator<=>(const Activation&) const = default;
};

// An operand that the instances may share. Null if it was left out.
struct Operand {
  const void* data = nullptr;
  int64_t instance_stride = 0;
  Type type = Type::kOpaque;

  template <typename T>
  JAX_OPS_INLINE const T* of(int64_t instance) const {
    return static_cast<const T*>(data) + instance * instance_stride;
  }

  auto operator<=>(const Operand&) const = default;
};

// What happens to a finished sum. epilogue.cuh does it.
struct Epilogue {
  Operand bias;
  Activation activation;

  // Whether the sums, which start from the bias, are y as they stand.
  JAX_OPS_INLINE bool is_bare() const { return activation.kind == Activation::kNone; }

  auto operator<=>(const Epilogue&) const = default;
};

// Output t reads inputs t * stride - pad + k * dilation, for k in [0, width).
struct Convolution {
  int64_t instances;  // of vmap and sharding
  int64_t batch, channels, out_channels, length, out_length;
  int64_t width, stride, dilation, pad;
  bool channels_last;
  Type type;
  int element_bytes;

  // The distance from a window's first input to its last.
  JAX_OPS_INLINE int64_t reach() const { return (width - 1) * dilation; }

  auto operator<=>(const Convolution&) const = default;
};

}  // namespace jax_ops
