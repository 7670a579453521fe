#include "ops/conv/call.h"

#include "ops/conv/depthwise/route.h"
#include "ops/reduce/buffers.h"

namespace jax_ops::depthwise {
namespace {

enum Slot { kX, kWeight, kBias, kState, kTaps, kDy };

// `x` and `y` may each be the array or its cotangent.
Arguments read_arguments(const Call& call, const Instances& instances, const Buffer& x,
                         const Buffer& y) {
  const Buffer& weight = call.operand(kWeight, "weight");
  const Buffer &bias = call.operands[kBias], &state = call.operands[kState],
               &taps = call.operands[kTaps];
  const Convolution conv =
      read_convolution(call, instances, x, instances.inner("x", x, 3), instances.inner("y", y, 3),
                       instances.inner("weight", weight, 2)[1]);
  require(conv.channels ? conv.out_channels % conv.channels == 0 : conv.out_channels == 0,
          conv.out_channels, " output channels are no multiple of ", conv.channels);
  require(!(state || taps) || is_causal(conv), "a state or tap counts need a causal convolution");
  expect_parameter("weight", weight, x.type);
  y.expect_type("y", x.type);
  state.expect_type("state", x.type);
  taps.expect_type("taps", conv.width <= UINT8_MAX ? Type::kU8 : Type::kS32);

  Arrays arrays{};
  arrays.x = read_operand("x", instances, x, signal_shape(conv, conv.channels, conv.length));
  arrays.weight = read_operand("weight", instances, weight, {conv.out_channels, conv.width});
  arrays.epilogue = read_epilogue(call, instances, bias, conv.out_channels, x.type);
  arrays.state =
      read_operand("state", instances, state, signal_shape(conv, conv.channels, conv.pad));
  arrays.taps = read_operand("taps", instances, taps, {conv.batch, conv.length});
  arrays.dy =
      read_operand("y", instances, y, signal_shape(conv, conv.out_channels, conv.out_length));
  return {conv, Pass::kFprop, arrays};
}

Job job_of(const Call& call, const Arguments& arguments, bool is_empty, int64_t max_parts) {
  const Arrays& arrays = arguments.arrays;
  const bool shared =
      arguments.conv.instances > 1 && !(arrays.x.instance_stride && arrays.dy.instance_stride);
  return {{arguments.conv, arguments.pass, arrays.weight.type, is_empty, arrays.epilogue.is_bare(),
           call.operands[kState].present, call.operands[kTaps].present, shared, max_parts},
          arguments};
}

}  // namespace

// (x, weight, bias?, state?, taps?) -> (y, next state?). Only a step of length 1 has a next state.
Job read_forward(const Call& call) {
  call.expect_slots(5, 2, {.operands = {kState}, .results = {1}});
  const Buffer &y = call.result(0, "y"), &next_state = call.results[1];
  const Instances instances(y, 3);
  Arguments arguments = read_arguments(call, instances, call.operand(kX, "x"), y);
  const Convolution& conv = arguments.conv;
  arguments.arrays.y = y.data;
  if (next_state) {
    require(call.operands[kState] && !call.operands[kTaps] && conv.length == 1,
            "a next state needs a state, one position and no tap counts");
    require(conv.channels <= kMaxStep / (conv.pad + 1), "the state of one batch row is too large");
    next_state.expect_type("the next state", y.type);
    instances.expect("the next state", next_state, signal_shape(conv, conv.channels, conv.pad));
    arguments.pass = Pass::kStep, arguments.next_state = next_state.data;
  }
  return job_of(call, arguments, y.elements() == 0, 1);
}

// (x?, weight, bias?, state?, taps?, dy) -> (dx?, dweight?, dbias?, dstate?, workspace?)
// With no x this is a transposed convolution, which makes dx alone and adds the bias to it.
Job read_backward(const Call& call) {
  call.expect_slots(6, 5);
  const Buffer &dx = call.results[0], &dweight = call.results[1], &dbias = call.results[2];
  const Buffer &dstate = call.results[3], &workspace = call.results[4];
  const Instances instances = dx        ? Instances(dx, 3)
                              : dweight ? Instances(dweight, 2)
                              : dbias   ? Instances(dbias, 1)
                                        : Instances(call.result(3, "every gradient"), 3);
  const Buffer& dy = call.operand(kDy, "dy");
  const bool transposes = !call.operands[kX];
  Arguments arguments =
      read_arguments(call, instances, transposes ? call.result(0, "dx") : call.operands[kX], dy);
  const Convolution& conv = arguments.conv;
  if (transposes) {
    require(!dweight && !dbias && !call.operands[kState] && arguments.arrays.epilogue.is_bare() &&
                conv.channels == conv.out_channels,
            "with no x there is no other gradient, state, activation or multiplier");
    arguments.arrays.x.data = nullptr;
  }
  require(!dstate || call.operands[kState], "a state's gradient needs a state");
  dx.expect_type("dx", conv.type);
  dstate.expect_type("dstate", conv.type);
  expect_parameter("dweight", dweight, conv.type);
  expect_parameter("dbias", dbias, conv.type);
  instances.expect("dx", dx, signal_shape(conv, conv.channels, conv.length));
  instances.expect("dweight", dweight, std::vector{conv.out_channels, conv.width});
  instances.expect("dbias", dbias, std::vector{conv.out_channels});
  instances.expect("dstate", dstate, signal_shape(conv, conv.channels, conv.pad));
  const bool is_empty = (transposes ? dx : dy).elements() == 0 || conv.instances == 0;
  const int64_t sums = dweight.elements() + dbias.elements();
  require(is_empty || sums == 0 || workspace.bytes() >= reduce::partial_bytes(1, sums, conv.type),
          "the workspace is too small");
  arguments.pass = sums == 0 ? Pass::kDgrad : dx || dstate ? Pass::kBackward : Pass::kWgrad;
  arguments.arrays.dx = dx.data, arguments.arrays.dstate = dstate.data;
  arguments.arrays.sums = {{reduce::sums_of(dweight), reduce::sums_of(dbias)}};
  arguments.workspace = workspace.data;
  return job_of(call, arguments, is_empty,
                sums ? reduce::parts_that_fit(workspace.bytes(), sums, conv.type) : INT32_MAX);
}

}  // namespace jax_ops::depthwise
