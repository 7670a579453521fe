#include "ops/conv/call.h"

#include "ops/conv/depthwise/neighbours.h"
#include "ops/conv/depthwise/route.h"
#include "ops/reduce/buffers.h"

namespace jax_ops::depthwise {
namespace {

enum Slot { kX, kWeight, kBias, kState, kTaps, kDy };
enum StepSlot { kIndices = 5 + kAddedForward.operands, kIds, kInitialIds, kStepOperands };

// `x` and `y` may each be the array or its cotangent.
Arguments read_arguments(const Call& call, const Instances& instances, const Buffer& x,
                         const Buffer& y, bool is_fused, bool is_pooled = false) {
  const Buffer& weight = call.operand(kWeight, "weight");
  const Buffer &bias = call.operands[kBias], &state = call.operands[kState],
               &taps = call.operands[kTaps];
  const Shape filter = instances.inner("weight", weight, 2);
  const Convolution given = read_convolution(call, instances, x, instances.inner("x", x, 3),
                                             instances.inner("y", y, 3), filter[1]);
  Convolution conv = given;
  if (is_fused) conv.out_channels = filter[0];
  if (is_fused && call.has("channels")) conv.channels = call.integer("channels", 1, given.channels);
  require(conv.channels ? conv.out_channels % conv.channels == 0 : conv.out_channels == 0,
          conv.out_channels, " output channels are no multiple of ", conv.channels);
  require(!(state || taps) || is_causal(conv), "a state or tap counts need a causal convolution");
  expect_parameter("weight", weight, x.type);
  y.expect_type("y", x.type);
  state.expect_type("state", x.type);
  taps.expect_type("taps", conv.width <= UINT8_MAX ? Type::kU8 : Type::kS32);

  FusedArrays arrays{};
  arrays.x = read_operand("x", instances, x, signal_shape(conv, given.channels, conv.length));
  arrays.weight = read_operand("weight", instances, weight, {conv.out_channels, conv.width});
  arrays.epilogue = read_epilogue(call, instances, bias, conv.out_channels, x.type);
  auto state_shape = signal_shape(conv, conv.channels, conv.pad);
  if (state && is_pooled) state_shape[0] = instances.inner("the pool", state, 3)[0];
  arrays.state = read_operand("state", instances, state, state_shape);
  arrays.taps = read_operand("taps", instances, taps, {conv.batch, conv.length});
  arrays.dy =
      read_operand("y", instances, y, signal_shape(conv, given.out_channels, conv.out_length));
  return {conv, Pass::kFprop, arrays};
}

bool has_no_y(const Convolution& conv) {
  return !conv.instances || !conv.batch || !conv.out_channels || !conv.out_length;
}

Job job_of(const Call& call, const Arguments& arguments, bool is_empty, int64_t max_parts,
           Fusion fusion, Gpu gpu) {
  const Arrays& arrays = arguments.arrays;
  const bool shared =
      arguments.conv.instances > 1 && !(arrays.x.instance_stride && arrays.dy.instance_stride);
  return {
      {arguments.conv, arguments.pass, arrays.weight.type, is_empty, arrays.epilogue.is_bare(),
       call.operands[kState].present, call.operands[kTaps].present, shared, max_parts, fusion, gpu},
      arguments};
}

States read_step(const Call& call, const Instances& instances, const Convolution& conv) {
  const Buffer &state = call.operands[kState], &next = call.results[1];
  require(state && !call.operands[kTaps] && conv.length == 1,
          "a next state needs a state, one position and no tap counts");
  require(conv.channels <= kMaxStep / (conv.pad + 1), "the state of one batch row is too large");
  const Shape shape = instances.inner("state", state, 3);
  next.expect_type("the next state", conv.type);
  instances.expect("the next state", next, shape);
  const auto by_row = [&](const char* name, size_t slot) {
    const Buffer buffer = call.added_operand(slot);
    buffer.expect_type(name, Type::kS32);
    return read_operand(name, instances, buffer, {conv.batch});
  };
  require(call.added_operand(kIds).present == call.added_operand(kInitialIds).present,
          "segment ids need initial ones");
  require(!call.added_operand(kIndices) || call.stream.only_loads ||
              (next.data == state.data && next.shape == state.shape && !has_no_y(conv)),
          "a pool must be updated in place, by some rows");
  return {next.data, by_row("indices", kIndices), shape[0], by_row("segment ids", kIds),
          by_row("initial segment ids", kInitialIds)};
}

// From the first gradient that a backward call has.
Instances instances_of(const Call& call) {
  constexpr int kRanks[] = {3, 2, 1, 3, -1, 3, 3, 1, 1};
  for (size_t slot = 0; slot < call.results.size(); ++slot) {
    if (call.results[slot] && kRanks[slot] >= 0) return {call.results[slot], kRanks[slot]};
  }
  refuse("every gradient is missing");
}

}  // namespace

// (x, weight, bias?, state?, taps?) -> (y, next state?). Only a step of length 1 has a next state.
// Both calls may go on with the slots of neighbours.h, and a step then with (indices?, segment
// ids?, initial segment ids?).
Job read_forward(const Call& call, Gpu gpu) {
  const bool has_rows = call.operands.size() > kIndices,
             is_fused = call.operands.size() > 5 && (!has_rows || call.has("slices"));
  call.expect_slots(5, 2, {.operands = {kState}, .results = {1}},
                    has_rows ? Added{kStepOperands - 5, kAddedForward.results} : kAddedForward);
  const Buffer &y = call.result(0, "y"), &next_state = call.results[1];
  const Instances instances(y, 3);
  Arguments arguments = read_arguments(call, instances, call.operand(kX, "x"), y, is_fused,
                                       call.added_operand(kIndices).present);
  const Convolution& conv = arguments.conv;
  arguments.arrays.y = y.data;
  require(next_state || !has_rows, "indices and segment ids need a next state");
  if (next_state) arguments.pass = Pass::kStep, arguments.step = read_step(call, instances, conv);
  const Fusion fusion = is_fused ? read_neighbours(call, instances, false, arguments) : Fusion{};
  return job_of(call, arguments, has_no_y(conv), 1, fusion, gpu);
}

// (x?, weight, bias?, state?, taps?, dy) -> (dx?, dweight?, dbias?, dstate?, workspace?)
// With no x this is a transposed convolution, which makes dx alone and adds the bias to it.
Job read_backward(const Call& call, Gpu gpu) {
  call.expect_slots(6, 5, {}, kAddedBackward);
  const bool is_fused = call.operands.size() > 6;
  const Buffer &dx = call.results[0], &dweight = call.results[1], &dbias = call.results[2];
  const Buffer &dstate = call.results[3], &workspace = call.results[4];
  const Instances instances = instances_of(call);
  const Buffer& dy = call.operand(kDy, "dy");
  const bool transposes = !call.operands[kX];
  Arguments arguments = read_arguments(
      call, instances, transposes ? call.result(0, "dx") : call.operands[kX], dy, is_fused);
  const Fusion fusion = is_fused ? read_neighbours(call, instances, true, arguments) : Fusion{};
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
  if (!is_fused) instances.expect("dx", dx, signal_shape(conv, conv.channels, conv.length));
  instances.expect("dweight", dweight, std::vector{conv.out_channels, conv.width});
  instances.expect("dbias", dbias, std::vector{conv.out_channels});
  instances.expect("dstate", dstate, signal_shape(conv, conv.channels, conv.pad));
  const bool is_empty = transposes ? dx.elements() == 0 : has_no_y(conv);
  const auto& snake = arguments.arrays.snake_sums.of;
  const int64_t snake_sums = snake[0].count + snake[1].count,
                sums = dweight.elements() + dbias.elements() + snake_sums;
  const int64_t room = workspace.bytes() - (snake_sums ? kSnakeSlack : 0);
  require(is_empty || sums == 0 || room >= reduce::partial_bytes(1, sums, conv.type),
          "the workspace is too small");
  arguments.pass = sums == 0                  ? Pass::kDgrad
                   : dx || dstate || is_fused ? Pass::kBackward
                                              : Pass::kWgrad;
  arguments.arrays.dx = dx.data, arguments.arrays.dstate = dstate.data;
  arguments.arrays.sums = {{reduce::sums_of(dweight), reduce::sums_of(dbias)}};
  arguments.workspace = workspace.data;
  return job_of(call, arguments, is_empty,
                sums ? reduce::parts_that_fit(room, sums, conv.type) : INT32_MAX, fusion, gpu);
}

}  // namespace jax_ops::depthwise
