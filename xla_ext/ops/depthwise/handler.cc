#include "ffi/convolution.h"
#include "ops/depthwise/banded_plan.h"
#include "ops/depthwise/long_stride.h"
#include "ops/depthwise/plan.h"
#include "ops/depthwise/tiled_plan.h"
#include "ops/reduce/buffers.h"

namespace jax_ops::depthwise {
namespace {

enum Slot { kX, kWeight, kBias, kState, kTaps, kDy };

struct Problem {
  Convolution conv;
  Arrays arrays;
  Request request;
  Gradients wanted{};
};

// `x` and `y` may each be the array or its cotangent.
Problem read_problem(const Call& call, const Groups& groups, const Buffer& x, const Buffer& y) {
  const Buffer& weight = call.operand(kWeight, "weight");
  const Buffer &bias = call.operands[kBias], &state = call.operands[kState],
               &taps = call.operands[kTaps];
  const Convolution conv =
      read_convolution(call, groups, x, groups.inner("x", x, 3), groups.inner("y", y, 3),
                       groups.inner("weight", weight, 2)[1]);
  require(conv.channels ? conv.out_channels % conv.channels == 0 : conv.out_channels == 0,
          conv.out_channels, " output channels are no multiple of ", conv.channels);
  require(!(state || taps) || is_causal(conv), "a state or tap counts need a causal convolution");
  expect_parameter("weight", weight, x.type);
  expect_parameter("bias", bias, x.type);
  y.expect_type("y", x.type);
  state.expect_type("state", x.type);
  taps.expect_type("taps", conv.width <= UINT8_MAX ? Type::kU8 : Type::kS32);

  Arrays arrays{};
  arrays.x = read_operand("x", groups, x, signal_shape(conv, conv.channels, conv.length));
  arrays.weight = read_operand("weight", groups, weight, {conv.out_channels, conv.width});
  arrays.bias = read_operand("bias", groups, bias, {conv.out_channels});
  arrays.state = read_operand("state", groups, state, signal_shape(conv, conv.channels, conv.pad));
  arrays.taps = read_operand("taps", groups, taps, {conv.batch, conv.length});
  arrays.dy = read_operand("y", groups, y, signal_shape(conv, conv.out_channels, conv.out_length));
  const bool shared = conv.groups > 1 && !(arrays.x.group_stride && arrays.dy.group_stride);
  return {conv, arrays, {false, state.present, taps.present, shared, 1}};
}

std::optional<BandedPlan> banded_plan(const Problem& problem) {
  const auto plan = plan_banded(problem.conv, problem.request, problem.arrays.weight.type);
  return plan && runs_banded() ? plan : std::nullopt;
}

template <typename Use>
void with_plan(const Problem& problem, Use use) {
  if (const auto causal = plan_causal(problem.conv, problem.request)) return use(*causal);
  if (const auto rows = plan_short(problem.conv, problem.request)) return use(*rows);
  if (const auto spaced = plan_spaced(problem.conv, problem.request)) return use(*spaced);
  if (const auto near = plan_near(problem.conv, problem.request)) return use(*near);
  if (const auto walk = plan_walk(problem.conv, problem.request)) return use(*walk);
  const auto slide = plan_slide(problem.conv, problem.request);
  if (!slide || tiled_beats_slide(problem.conv, problem.wanted)) {
    if (const auto tiled = plan_tiled(problem.conv, problem.request, problem.wanted))
      return use(*tiled);
  }
  if (slide) return use(*slide);
  use(plan_general(problem.conv, problem.request));
}

}  // namespace

// (x, weight, bias?, state?, taps?) -> (y, next state?). Only a step of length 1 has a next state.
void handle_forward(const Call& call) {
  call.expect_slots(5, 2, {.operands = {kState}, .results = {1}});
  const Buffer &y = call.result(0, "y"), &next_state = call.results[1];
  const Groups groups(y, 3);
  Problem problem = read_problem(call, groups, call.operand(kX, "x"), y);
  const Convolution& conv = problem.conv;
  problem.arrays.y = y.data;
  if (next_state) {
    require(call.operands[kState] && !call.operands[kTaps] && conv.length == 1,
            "a next state needs a state, one position and no tap counts");
    require(conv.channels <= kMaxStep / (conv.pad + 1), "the state of one batch row is too large");
    next_state.expect_type("the next state", y.type);
    groups.expect("the next state", next_state, signal_shape(conv, conv.channels, conv.pad));
  }
  if (y.elements() == 0) return;
  if (next_state) return launch_step(call.stream, conv, problem.arrays, next_state.data);
  const auto run = [&](const auto& plan) {
    launch_forward(call.stream, conv, plan, problem.arrays);
  };
  const auto banded = banded_plan(problem);
  banded ? run(*banded) : with_plan(problem, run);
}

// (x?, weight, bias?, state?, taps?, dy) -> (dx?, dweight?, dbias?, dstate?, workspace?)
// With no x this is a transposed convolution, which makes dx alone and adds the bias to it.
void handle_backward(const Call& call) {
  call.expect_slots(6, 5);
  const Buffer &dx = call.results[0], &dweight = call.results[1], &dbias = call.results[2];
  const Buffer &dstate = call.results[3], &workspace = call.results[4];
  const Groups groups = dx        ? Groups(dx, 3)
                        : dweight ? Groups(dweight, 2)
                        : dbias   ? Groups(dbias, 1)
                                  : Groups(call.result(3, "every gradient"), 3);
  const Buffer& dy = call.operand(kDy, "dy");
  const bool transposes = !call.operands[kX];
  Problem problem =
      read_problem(call, groups, transposes ? call.result(0, "dx") : call.operands[kX], dy);
  const Convolution& conv = problem.conv;
  if (transposes) {
    require(!dweight && !dbias && !call.operands[kState] &&
                conv.activation.kind == Activation::kNone && conv.channels == conv.out_channels,
            "with no x there is no other gradient, state, activation or multiplier");
    problem.arrays.x.data = nullptr;
  }
  require(!dstate || call.operands[kState], "a state's gradient needs a state");
  dx.expect_type("dx", conv.type);
  dstate.expect_type("dstate", conv.type);
  expect_parameter("dweight", dweight, conv.type);
  expect_parameter("dbias", dbias, conv.type);
  groups.expect("dx", dx, signal_shape(conv, conv.channels, conv.length));
  groups.expect("dweight", dweight, std::vector{conv.out_channels, conv.width});
  groups.expect("dbias", dbias, std::vector{conv.out_channels});
  groups.expect("dstate", dstate, signal_shape(conv, conv.channels, conv.pad));
  if ((transposes ? dx : dy).elements() == 0 || conv.groups == 0) {
    for (const Buffer* result : {&dx, &dweight, &dbias, &dstate}) {
      device::fill_zero(call.stream, result->data, result->bytes());
    }
    return;
  }

  const int64_t sums = dweight.elements() + dbias.elements();
  require(sums == 0 || workspace.bytes() >= reduce::partial_bytes(1, sums, conv.type),
          "the workspace is too small");
  problem.request.backward = true;
  problem.request.max_parts =
      sums ? reduce::parts_that_fit(workspace.bytes(), sums, conv.type) : INT32_MAX;
  problem.wanted = {dx.data != nullptr, sums > 0};
  problem.arrays.dx = dx.data;
  problem.arrays.dstate = dstate.data;
  problem.arrays.sums = {{reduce::sums_of(dweight), reduce::sums_of(dbias)}};
  if (has_long_stride(conv))
    return launch_by_windows(call.stream, conv, problem.arrays, problem.request.max_parts,
                             workspace.data);
  const auto run = [&]<typename Plan>(const Plan& plan) {
    const reduce::Partials partials(problem.arrays.sums, plan.parts, conv.type, workspace.data,
                                    std::is_same_v<Plan, GeneralPlan>);
    problem.arrays.sums = partials.staged();
    launch_backward(call.stream, conv, plan, problem.arrays);
    partials.finish(call.stream);
  };
  if (const auto banded = banded_plan(problem)) return run(*banded);
  const auto mirror = dx && dweight && !plan_spaced(conv, problem.request)
                          ? plan_mirrored(conv, problem.request)
                          : std::nullopt;
  mirror ? run(*mirror) : with_plan(problem, run);
}

}  // namespace jax_ops::depthwise
