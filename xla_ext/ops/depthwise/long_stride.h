// The backward pass of a long stride, at which most taps miss any one input. The depthwise kernels
// try every tap on every input, so this borrows the general dense ones, which go by windows.
#pragma once

#include "ops/dense/plan.h"
#include "ops/depthwise/plan.h"

namespace jax_ops::depthwise {

inline bool has_long_stride(const Convolution& conv) {
  return least(conv.stride, conv.width) > kMaxTiledStride && conv.length > 0 &&
         conv.activation.kind == Activation::kNone;
}

inline void launch_by_windows(device::Stream stream, const Convolution& conv, const Arrays& arrays,
                              int64_t max_parts, void* workspace) {
  dense::Product p = dense::product_of(conv, conv.channels);
  p.x.data = const_cast<void*>(arrays.x.data), p.x.group_stride = arrays.x.group_stride;
  p.y.data = const_cast<void*>(arrays.dy.data), p.y.group_stride = arrays.dy.group_stride;
  if (arrays.sums.of[0].data || arrays.sums.of[1].data) {
    dense::Correlation c{p, p.y};
    const int64_t parts = dense::general_parts(c, max_parts);
    const reduce::Partials partials(arrays.sums, parts, conv.type, workspace);
    c.sums = partials.staged();
    dense::launch_general(stream, c, parts);
    partials.finish(stream);
  }
  if (!arrays.dx) return;
  p.weight = arrays.weight, p.bias = arrays.x.data ? Operand{} : arrays.bias;
  p.x.data = arrays.dx, p.x.group_stride = conv.batch * p.x.batch_stride;
  for (const dense::Product& part : dense::transposed(p, p.y, p.x))
    dense::launch_general(stream, part);
}

}  // namespace jax_ops::depthwise
