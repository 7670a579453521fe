// Reads the slots and attributes that a fused depthwise call adds.
//
// Operands: input gate?, gate?, residual?, alpha?, beta?, and backward the further parts of dy?
// Results: the further parts of y?, or backward dinput gate?, dgate?, dalpha?, dbeta?
//
// `slices` says at which channel of x the input, its gate, the gate and the residual begin, or has
// -1. `gradient_slices` says the same of dx, which they must fill.
#pragma once

#include "ffi/call.h"
#include "ops/conv/depthwise/problem.h"

namespace jax_ops::depthwise {

inline constexpr Added kAddedForward{5, kMaxSplit - 1}, kAddedBackward{4 + kMaxSplit, 4};

// Completes `arguments`, which has the rest of the call.
Fusion read_neighbours(const Call&, const Instances&, bool is_backward, Arguments& arguments);

}  // namespace jax_ops::depthwise
