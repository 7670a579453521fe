// The two computations that every dense convolution, transposed one and gradient comes down to.
#pragma once

#include <optional>
#include <vector>

#include "base/convolution.h"
#include "ops/reduce/partials.h"

namespace jax_ops::dense {

// An array of channels and positions, in either order. Strides count elements.
struct Signal {
  void* data;
  int64_t group_stride, batch_stride, channel_stride, position_stride, length;

  // With one channel or one position, the two orders are the same.
  JAX_OPS_INLINE bool channels_last() const { return position_stride != 1; }

  JAX_OPS_INLINE int64_t offset(int64_t group, int64_t row, int64_t channel,
                                int64_t position) const {
    return group * group_stride + row * batch_stride + channel * channel_stride +
           position * position_stride;
  }

  auto operator<=>(const Signal&) const = default;
};

// Window t of x is the positions t * stride + tap * dilation - pad. The convolution's own groups
// are called sets here; `channels` and `outs` are those of one set.
struct Windows {
  Signal x;
  int64_t groups, batch, sets, channels, outs, taps, count;
  int64_t stride, dilation, pad;
  Type type;
  int element_bytes;
  bool exact;  // float32 may not be rounded to TF32

  auto operator<=>(const Windows&) const = default;
};

// Each window, times the weights of an out and a phase, is the element of y at position
// t * out_stride + phase + out_offset, if there is one.
struct Product : Windows {
  struct WeightStrides {
    int64_t origin, set, out, phase, channel, tap;

    auto operator<=>(const WeightStrides&) const = default;
  };

  Signal y;
  void* before;  // y before the activation, if wanted
  Operand weight, bias;
  WeightStrides at;
  int64_t phases, out_stride, out_offset;
  int64_t short_phases;  // the last so many have no first tap; not all kernels take any
  Activation activation;
  // If not 0, there is one true out, and `outs` are its taps: its result t is the sum over them of
  // window t + out * fold.
  int64_t fold;

  auto operator<=>(const Product&) const = default;
};

// The sum of each window times dy at its position, and the sum of dy.
struct Correlation : Windows {
  Signal dy;
  reduce::SumPair sums;  // [groups, sets * outs, channels, taps] and [groups, sets * outs]

  auto operator<=>(const Correlation&) const = default;
};

// A convolution in `sets` groups, which has no arrays yet.
Product product_of(const Convolution& conv, int64_t sets);

// The same product with its taps as outs, if it has one out. Tensor cores make eight for the price
// of one, and x is then read once instead of once for each tap.
std::optional<Product> folded(const Product& p);

// A convolution's transpose, as products that between them write every position of `result`. None
// has a zero weight, which would spread a NaN.
std::vector<Product> transposed(const Product& forward, const Signal& source, const Signal& result);

// The same as one product, if it is two that differ by a tap.
std::optional<Product> transposed_at_once(const Product& forward, const Signal& source,
                                          const Signal& result);

}  // namespace jax_ops::dense
