// Reads the buffers and attributes that every convolution has.
#pragma once

#include "ffi/call.h"
#include "ops/conv/problem.h"

namespace jax_ops {

// Lets kernels keep steps in 32 bits.
inline constexpr int64_t kMaxStep = int64_t{1} << 30;

inline std::vector<int64_t> signal_shape(const Convolution& conv, int64_t channels,
                                         int64_t length) {
  if (conv.channels_last) return {conv.batch, length, channels};
  return {conv.batch, channels, length};
}

// `x` and `y` are shapes within one instance. Any output length is valid: it implies the high
// padding.
inline Convolution read_convolution(const Call& call, const Instances& instances,
                                    const Buffer& typed, Shape x, Shape y, int64_t width) {
  require(is_float(typed.type), "convolutions take floating-point arrays");
  require(1 <= width && width <= kMaxStep, "a kernel width of ", width, " is not supported");
  const bool last = call.flag("channels_last");
  const Convolution conv{instances.count(),
                         x[0],
                         x[last ? 2 : 1],
                         y[last ? 2 : 1],
                         x[last ? 1 : 2],
                         y[last ? 1 : 2],
                         width,
                         call.integer("stride", 1, kMaxStep),
                         call.integer("dilation", 1, kMaxStep),
                         call.integer("pad", -kMaxExtent),
                         last,
                         typed.type,
                         typed.element_bytes};
  require(y[0] == x[0], "x and y differ in batch size");
  checked_product(conv.width, conv.dilation);
  checked_product(conv.out_length, conv.stride);
  return conv;
}

inline Operand read_operand(const char* name, const Instances& instances, const Buffer& buffer,
                            const std::vector<int64_t>& shape) {
  return {buffer.data, instances.stride(name, buffer, shape), buffer.type};
}

// Parameters may have another floating-point type than x, but f64 mixes with nothing.
inline void expect_parameter(const char* name, const Buffer& buffer, Type x_type) {
  require(
      !buffer || (is_float(buffer.type) && (buffer.type == Type::kF64) == (x_type == Type::kF64)),
      name, " has a type that does not go with x's");
}

inline Epilogue read_epilogue(const Call& call, const Instances& instances, const Buffer& bias,
                              int64_t outs, Type x_type) {
  expect_parameter("bias", bias, x_type);
  const auto kind = Activation::Kind(call.integer("activation", 0, Activation::kSigmoid));
  return {read_operand("bias", instances, bias, {outs}), {kind, call.real("slope")}};
}

// None if the call has no such attribute.
inline Activation read_input_activation(const Call& call, Activation::Kind last) {
  if (!call.has("input_activation")) return {};
  return {Activation::Kind(call.integer("input_activation", 0, last)), call.real("input_slope")};
}

inline void expect_something_to_fuse(const Convolution& conv) {
  require(conv.channels && conv.out_channels && conv.length && conv.out_length &&
              conv.type != Type::kF64,
          "a fused call needs positions, channels, and a type other than float64");
}

}  // namespace jax_ops
