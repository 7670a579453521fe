// From a call's buffers to the sums that kernels write.
#pragma once

#include "ffi/call.h"
#include "ops/reduce/partials.h"

namespace jax_ops::reduce {

inline Sums sums_of(const Buffer& buffer) {
  return {buffer.elements() ? buffer.data : nullptr, buffer.type, buffer.elements()};
}

// A sum of `element`s leaves a kernel rounded to that type, or as it was accumulated.
inline void expect_sum_of(const char* name, const Buffer& sum, Type element) {
  require(is_float(element), "only floating-point arrays are summed");
  if (sum.type != element) sum.expect_type(name, accumulator_type(element));
}

}  // namespace jax_ops::reduce
