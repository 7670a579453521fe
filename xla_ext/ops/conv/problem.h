// What the depthwise and the dense convolutions both describe.
#pragma once

#include <compare>

#include "base/integer.h"
#include "base/types.h"

namespace jax_ops {

// A backward pass is dgrad and wgrad at once. A step is one position, with the state after it.
enum class Pass { kFprop, kDgrad, kWgrad, kBackward, kStep };

struct Activation {
  // Exported programs store these by number. Snake has parameters, and only a depthwise prologue
  // takes it.
  enum Kind { kNone, kSilu, kRelu, kGelu, kGeluTanh, kLeakyRelu, kElu, kTanh, kSigmoid, kSnake };

  Kind kind;
  double slope;

  JAX_OPS_INLINE explicit operator bool() const { return kind != kNone; }
  bool takes_exponential() const { return *this && kind != kRelu && kind != kLeakyRelu; }

  auto operator<=>(const Activation&) const = default;
};

// An array of channels and positions, in either order. Strides count elements.
struct Signal {
  void* data;
  int64_t instance_stride, batch_stride, channel_stride, position_stride, length;

  // With one channel or one position, the two orders are the same.
  JAX_OPS_INLINE bool channels_last() const { return position_stride != 1; }

  JAX_OPS_INLINE int64_t offset(int64_t instance, int64_t row, int64_t channel,
                                int64_t position) const {
    return instance * instance_stride + row * batch_stride + channel * channel_stride +
           position * position_stride;
  }

  template <typename T>
  JAX_OPS_INLINE T* at(int64_t instance, int64_t row, int64_t channel, int64_t position) const {
    return static_cast<T*>(data) + offset(instance, row, channel, position);
  }

  auto operator<=>(const Signal&) const = default;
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
  JAX_OPS_INLINE bool is_bare() const { return !activation; }

  auto operator<=>(const Epilogue&) const = default;
};

// The arrays like y that a fused epilogue reads, after its activation. Null if they were left out.
// The `factors` are a gate or, in a dgrad, the inputs of an `activation` whose derivative is one.
struct Sources {
  const void *factors, *residual;
  Activation activation;

  JAX_OPS_INLINE explicit operator bool() const { return factors || residual; }
  int count() const { return bool(factors) + bool(residual); }

  auto operator<=>(const Sources&) const = default;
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
