#include "ops/conv/call.h"

#include <cstdlib>
#include <utility>

#include "ops/conv/dense/route.h"
#include "ops/reduce/buffers.h"

namespace jax_ops::dense {
namespace {

// The switch that cuDNN and cuBLAS obey.
bool is_tf32_off() {
  const char* value = std::getenv("NVIDIA_TF32_OVERRIDE");
  return value && std::string_view(value) == "0";
}

// The convolution from x to y with a weight [outs, channels of a group, width], whichever of the
// three a call makes. Its weight and epilogue are left to the caller.
Fprop read_fprop(const Call& call, const Instances& instances, const Buffer& x, const Buffer& y,
                 const Buffer& weight) {
  const Shape filter = instances.inner("weight", weight, 3);
  const Convolution conv = read_convolution(call, instances, x, instances.inner("x", x, 3),
                                            instances.inner("y", y, 3), filter[2]);
  const int64_t groups = call.integer("sets", 1);
  require(conv.out_channels == filter[0] && filter[0] % groups == 0 &&
              conv.channels == checked_product(filter[1], groups),
          "a weight ", filter, " in ", groups, " groups does not take ", conv.channels,
          " channels to ", conv.out_channels);
  y.expect_type("y", x.type);
  if (call.has("input_activation") || call.operands.size() > 3) expect_something_to_fuse(conv);
  Fprop p = fprop_of(conv, groups);
  p.x.data = x.data, p.y.data = y.data, p.exact = call.flag("exact") || is_tf32_off();
  p.x.instance_stride = instances.stride("x", x, signal_shape(conv, conv.channels, conv.length));
  p.y.instance_stride =
      instances.stride("y", y, signal_shape(conv, conv.out_channels, conv.out_length));
  return p;
}

void read_parameters(Fprop& p, const Call& call, const Instances& instances, const Buffer& weight,
                     const Buffer& bias, int64_t biases) {
  expect_parameter("weight", weight, p.type);
  p.weight = read_operand("weight", instances, weight, {p.groups * p.outs, p.channels, p.taps});
  p.epilogue = read_epilogue(call, instances, bias, biases, p.type);
}

Wgrad read_wgrad(const Fprop& p, const Instances& instances, const Buffer& dweight,
                 const Buffer& dbias) {
  expect_parameter("dweight", dweight, p.type);
  expect_parameter("dbias", dbias, p.type);
  instances.expect("dweight", dweight, std::vector{p.groups * p.outs, p.channels, p.taps});
  instances.expect("dbias", dbias, std::vector{p.groups * p.outs});
  return {p, p.y, {{reduce::sums_of(dweight), reduce::sums_of(dbias)}}};
}

// The input's activation is the prologue, unless there are `inputs` to take its derivative at.
void read_neighbours(Fprop& p, const Call& call, const Buffer& result, const Buffer& inputs) {
  const Buffer residual = call.added_operand(3);
  const Activation activation = read_input_activation(call, Activation::kTanh);
  residual.expect_like("the residual", result), inputs.expect_like("the activated array", result);
  require(!inputs || (activation && p.epilogue.is_bare()),
          "a derivative needs an input activation, and no other");
  p.sources = {inputs.data, residual.data};
  (inputs ? p.sources.activation : p.prologue) = activation;
}

// (x, weight, bias?, residual?, inputs?) -> (y, y before the activation?, workspace?)
Arguments read_forward(const Call& call) {
  call.expect_slots(3, 3, {}, {.operands = 2});
  const Buffer &y = call.result(0, "y"), &preactivation = call.results[1],
               &weight = call.operand(1, "weight");
  const Instances instances(y, 3);
  Fprop p = read_fprop(call, instances, call.operand(0, "x"), y, weight);
  read_parameters(p, call, instances, weight, call.operands[2], p.groups * p.outs);
  preactivation.expect_like("the activation's input", y);
  require(!preactivation || !p.epilogue.is_bare(), "there is no activation to have an input");
  p.preactivation = preactivation.data;
  read_neighbours(p, call, y, call.added_operand(4));
  return {p};
}

// (dy, weight, bias?, residual?, inputs?) -> (dx, workspace?). With a bias, this is a transposed
// convolution.
Arguments read_input_gradient(const Call& call) {
  call.expect_slots(3, 2, {}, {.operands = 2});
  const Buffer &dx = call.result(0, "dx"), &weight = call.operand(1, "weight");
  const Instances instances(dx, 3);
  Fprop p = read_fprop(call, instances, dx, call.operand(0, "dy"), weight);
  read_parameters(p, call, instances, weight, call.operands[2], p.groups * p.channels);
  read_neighbours(p, call, dx, call.added_operand(4));
  return {p};
}

// (x, dy) -> (dweight, dbias?, workspace?)
Arguments read_weight_gradient(const Call& call) {
  call.expect_slots(2, 3);
  const Buffer& dweight = call.result(0, "dweight");
  const Instances instances(dweight, 3);
  Fprop p = read_fprop(call, instances, call.operand(0, "x"), call.operand(1, "dy"), dweight);
  p.epilogue = read_epilogue(call, instances, {}, 0, p.type);
  p.prologue = read_input_activation(call, Activation::kTanh);
  return {p, read_wgrad(p, instances, dweight, call.results[1])};
}

// (x, weight, dy, residual?, y before the activation?) -> (dx, dweight, dbias?, workspace?)
Arguments read_backward(const Call& call) {
  call.expect_slots(3, 4, {}, {.operands = 2});
  const Buffer &x = call.operand(0, "x"), &weight = call.operand(1, "weight"),
               &dy = call.operand(2, "dy"), &dx = call.result(0, "dx");
  const Instances instances(dx, 3);
  Wgrad c = read_wgrad(read_fprop(call, instances, x, dy, weight), instances,
                       call.result(1, "dweight"), call.results[2]);
  dx.expect_type("dx", x.type);
  instances.expect("dx", dx, instances.inner("x", x, 3));
  Fprop p = read_fprop(call, instances, dx, dy, weight);
  read_parameters(p, call, instances, weight, {}, 0);
  const Buffer preactivation = call.added_operand(4);
  preactivation.expect_like("the activation's input", dy);
  require(bool(preactivation) != p.epilogue.is_bare(), "an activation and its input go together");
  const Pullback pullback{preactivation.data, std::exchange(p.epilogue.activation, {})};
  c.prologue = read_input_activation(call, Activation::kTanh);
  read_neighbours(p, call, dx, c.prologue ? x : Buffer{});
  return {p, c, nullptr, pullback};
}

}  // namespace

Job read(const Call& call, Pass pass, Gpu gpu) {
  constexpr std::array kReaders{read_forward, read_input_gradient, read_weight_gradient,
                                read_backward};
  Arguments arguments = kReaders[int(pass)](call);
  arguments.workspace = call.results.back().data;
  Problem problem{pass, arguments.fprop,   arguments.wgrad, call.results.back().bytes(),
                  gpu,  arguments.pullback};
  Fprop& p = problem.fprop;
  Wgrad& c = problem.wgrad;
  static char any_array;
  for (void** data : {&p.x.data, &p.y.data, &p.preactivation, &c.x.data, &c.dy.data,
                      &c.sums.of[0].data, &c.sums.of[1].data})
    *data = *data ? &any_array : nullptr;
  for (const void** data : {&p.weight.data, &p.epilogue.bias.data, &p.sources.factors,
                            &p.sources.residual, &problem.pullback.preactivation})
    *data = *data ? &any_array : nullptr;
  for (Activation* each : {&p.epilogue.activation, &p.prologue, &p.sources.activation, &c.prologue,
                           &problem.pullback.activation})
    each->slope = 0;
  return {problem, arguments};
}

}  // namespace jax_ops::dense
