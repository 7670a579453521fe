#include "ops/conv/depthwise/neighbours.h"

#include <numeric>

#include "ops/conv/call.h"
#include "ops/reduce/buffers.h"

namespace jax_ops::depthwise {
namespace {

struct Reader {
  const Call& call;
  const Instances& instances;
  const Convolution& conv;
  Fusion fusion{.exists = true, .alignment = kSpan};

  int64_t channels_of(const char* name, const Buffer& buffer) const {
    return buffer ? instances.inner(name, buffer, 3)[conv.channels_last ? 2 : 1] : 0;
  }

  Signal whole(const char* name, const Buffer& buffer, bool is_result, int64_t channels,
               int64_t length) {
    if (!buffer) return {};
    const auto shape = signal_shape(conv, channels, length);
    buffer.expect_type(name, conv.type);
    if (is_result) instances.expect(name, buffer, shape);
    fusion.alignment = std::gcd(fusion.alignment, channels),
    fusion.widest = most(fusion.widest, channels);
    return {buffer.data,
            instances.stride(name, buffer, shape),
            channels * length,
            conv.channels_last ? 1 : length,
            conv.channels_last ? channels : 1,
            length};
  }

  Signal moved(Signal signal, int64_t channels) const {
    signal.data = reinterpret_cast<void*>(uintptr_t(signal.data) +
                                          channels * signal.channel_stride * conv.element_bytes);
    return signal;
  }

  // `own` or, unless `first` is -1, those channels of `container`. `is_output` says whether it is
  // like y.
  Signal neighbour(const char* name, const Buffer& own, const Buffer& container, int64_t first,
                   bool is_result, bool is_output) {
    const int64_t channels = is_output ? conv.out_channels : conv.channels,
                  length = is_output ? conv.out_length : conv.length;
    if (first == -1) return whole(name, own, is_result, channels, length);
    const int64_t all = channels_of(name, container);
    require(!own && 0 <= first && first <= all - channels, name, " is no slice of ", all,
            " channels");
    fusion.alignment = std::gcd(std::gcd(fusion.alignment, first), channels);
    return moved(whole(name, container, is_result, all, length), first);
  }

  Shape slices(const char* name) const {
    const Shape firsts = call.integers(name);
    require(firsts.rank() == 4, name, " needs four numbers");
    return firsts;
  }

  void read_parts(FusedArrays& arrays, const Buffer& first, const Buffer* others, bool is_result) {
    int64_t start = 0;
    for (int i = 0; i < kMaxSplit; ++i) {
      const Buffer& part = i ? others[i - 1] : first;
      const int64_t channels = channels_of("a part of y", part);
      arrays.parts[i] =
          moved(whole("a part of y", part, is_result, channels, conv.out_length), -start);
      arrays.starts[i] = start, start += channels;
      fusion.has_split |= i && part;
    }
    require(start == conv.out_channels, "the parts of y have ", start, " channels, not ",
            conv.out_channels);
  }

  Operand snake_parameter(const char* name, const Buffer& buffer) const {
    expect_parameter(name, buffer, conv.type);
    return read_operand(name, instances, buffer, {conv.channels});
  }

  void read_gradients(FusedArrays& arrays) {
    const Buffer &dx = call.results[0], *added = &call.results[5];
    const Shape firsts = slices("gradient_slices");
    arrays.dinput = neighbour("dx", {}, dx, firsts[0], true, false);
    arrays.dinput_gate =
        neighbour("the input gate's gradient", added[0], dx, firsts[1], true, false);
    arrays.dgate = neighbour("the gate's gradient", added[1], dx, firsts[2], true, true);
    arrays.dresidual = neighbour("the residual's gradient", {}, dx, firsts[3], true, true);
    int64_t filled = 0;
    for (int i = 0; i < 4; ++i)
      filled += (firsts[i] >= 0) * (i < 2 ? conv.channels : conv.out_channels);
    const bool leaves_gaps = call.has("leaves_gaps") && call.flag("leaves_gaps");
    require(filled == channels_of("dx", dx) || leaves_gaps, "the slices do not fill dx");
    require((arrays.input_gate.data || !arrays.dinput_gate.data) &&
                (arrays.gate.data || !arrays.dgate.data) &&
                (arrays.alpha.data || !added[2].elements()) &&
                (arrays.beta.data || !added[3].elements()),
            "a gradient needs its operand");
    for (int i = 0; i < 2; ++i) {
      expect_parameter("a snake's gradient", added[2 + i], conv.type);
      instances.expect("a snake's gradient", added[2 + i], std::vector{conv.channels});
      arrays.snake_sums.of[i] = reduce::sums_of(added[2 + i]);
    }
  }
};

}  // namespace

Fusion read_neighbours(const Call& call, const Instances& instances, bool is_backward,
                       Arguments& arguments) {
  expect_something_to_fuse(arguments.conv);
  Reader reader{call, instances, arguments.conv};
  FusedArrays& arrays = arguments.arrays;
  const Buffer &x = call.operand(0, "x"), *added = &call.operands[5 + is_backward];
  const Shape firsts = reader.slices("slices");
  require(firsts[0] >= 0, "the input must be a slice of x");
  arrays.input = reader.neighbour("the input", {}, x, firsts[0], false, false);
  arrays.input_gate = reader.neighbour("the input gate", added[0], x, firsts[1], false, false);
  arrays.gate = reader.neighbour("the gate", added[1], x, firsts[2], false, true);
  arrays.residual = reader.neighbour("the residual", added[2], x, firsts[3], false, !is_backward);
  arrays.input_activation = read_input_activation(call, Activation::kSnake);
  require(added[3].present == (arrays.input_activation.kind == Activation::kSnake) &&
              (added[3] || !added[4]),
          "a snake needs alpha, and nothing else has parameters");
  arrays.alpha = reader.snake_parameter("alpha", added[3]);
  arrays.beta = reader.snake_parameter("beta", added[4]);
  if (is_backward) {
    reader.read_parts(arrays, call.operands[5], added + 5, false);
    reader.read_gradients(arrays);
  } else {
    reader.read_parts(arrays, call.results[0], &call.results[2], true);
  }
  arguments.is_fused = true;
  Fusion fusion = reader.fusion;
  fusion.input_activation = arrays.input_activation.kind;
  fusion.has_input_gate = arrays.input_gate.data, fusion.has_gate = arrays.gate.data;
  fusion.has_residual = arrays.residual.data || arrays.dresidual.data;
  return fusion;
}

}  // namespace jax_ops::depthwise
