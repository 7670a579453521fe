#include "ffi/convolution.h"
#include "ops/dense/plan.h"
#include "ops/reduce/buffers.h"

namespace jax_ops::dense {
namespace {

// The convolution from x to y with a weight [outs, channels of a set, width], whichever of the
// three a handler makes. Its weight and bias are left to the caller.
Product read_product(const Call& call, const Groups& groups, const Buffer& x, const Buffer& y,
                     const Buffer& weight) {
  const Shape filter = groups.inner("weight", weight, 3);
  const Convolution conv = read_convolution(call, groups, x, groups.inner("x", x, 3),
                                            groups.inner("y", y, 3), filter[2]);
  const int64_t sets = call.integer("sets", 1);
  require(conv.out_channels == filter[0] && filter[0] % sets == 0 &&
              conv.channels == checked_product(filter[1], sets),
          "a weight ", filter, " in ", sets, " sets does not take ", conv.channels, " channels to ",
          conv.out_channels);
  y.expect_type("y", x.type);
  const auto signal = [&](const char* name, const Buffer& buffer, int64_t channels,
                          int64_t length) {
    return Signal{buffer.data,
                  groups.stride(name, buffer, signal_shape(conv, channels, length)),
                  channels * length,
                  conv.channels_last && channels > 1 ? 1 : length,
                  conv.channels_last ? channels : 1,
                  length};
  };
  Product p{};
  p.x = signal("x", x, conv.channels, conv.length);
  p.y = signal("y", y, conv.out_channels, conv.out_length);
  p.groups = conv.groups, p.batch = conv.batch, p.sets = sets;
  p.channels = filter[1], p.outs = filter[0] / sets, p.taps = conv.width, p.count = conv.out_length;
  p.stride = conv.stride, p.dilation = conv.dilation, p.pad = conv.pad;
  p.type = conv.type, p.element_bytes = conv.element_bytes, p.exact = call.flag("exact");
  p.at = {0, p.outs * p.channels * p.taps, p.channels * p.taps, 0, p.taps, 1};
  p.phases = p.out_stride = 1;
  p.activation = conv.activation;
  return p;
}

void read_parameters(Product& p, const Groups& groups, const Buffer& weight, const Buffer& bias,
                     int64_t biases) {
  expect_parameter("weight", weight, p.type);
  expect_parameter("bias", bias, p.type);
  p.weight = read_operand("weight", groups, weight, {p.sets * p.outs, p.channels, p.taps});
  p.bias = read_operand("bias", groups, bias, {biases});
}

void run(const Call& call, const Product& p, const Buffer& workspace) {
  if (const auto small = plan_small(p, device::shared_limit())) return launch(call.stream, *small);
  if (const auto part = folded(p)) {
    const auto plan = plan_product(*part, workspace.bytes(), device::shared_limit());
    if (plan) return launch(call.stream, *part, *plan, workspace.data);
  }
  const auto plan = plan_product(p, workspace.bytes(), device::shared_limit());
  plan ? launch(call.stream, p, *plan, workspace.data) : launch_general(call.stream, p);
}

}  // namespace

// (x, weight, bias?) -> (y, y before the activation?, workspace?)
void handle_forward(const Call& call) {
  call.expect_slots(3, 3);
  const Buffer &y = call.result(0, "y"), &before = call.results[1],
               &weight = call.operand(1, "weight");
  const Groups groups(y, 3);
  Product p = read_product(call, groups, call.operand(0, "x"), y, weight);
  read_parameters(p, groups, weight, call.operands[2], p.sets * p.outs);
  before.expect_like("the activation's input", y);
  require(!before || p.activation.kind != Activation::kNone,
          "there is no activation to have an input");
  p.before = before.data;
  if (y.elements() != 0) run(call, p, call.results[2]);
}

// (dy, weight, bias?) -> (dx, workspace?). With a bias, this is a transposed convolution.
void handle_input_gradient(const Call& call) {
  call.expect_slots(3, 2);
  const Buffer &dx = call.result(0, "dx"), &weight = call.operand(1, "weight");
  const Groups groups(dx, 3);
  Product p = read_product(call, groups, dx, call.operand(0, "dy"), weight);
  read_parameters(p, groups, weight, call.operands[2], p.sets * p.channels);
  if (dx.elements() == 0) return;
  for (const Product& part : transposed(p, p.y, p.x)) run(call, part, call.results[1]);
}

// (x, dy) -> (dweight, dbias?, workspace?)
void handle_weight_gradient(const Call& call) {
  call.expect_slots(2, 3);
  const Buffer &dweight = call.result(0, "dweight"), &dbias = call.results[1],
               &workspace = call.results[2];
  const Buffer& dy = call.operand(1, "dy");
  const Groups groups(dweight, 3);
  const Product p = read_product(call, groups, call.operand(0, "x"), dy, dweight);
  expect_parameter("dweight", dweight, p.type);
  expect_parameter("dbias", dbias, p.type);
  groups.expect("dbias", dbias, std::vector{p.sets * p.outs});
  if (dy.elements() == 0 || p.groups == 0) {
    device::fill_zero(call.stream, dweight.data, dweight.bytes());
    return device::fill_zero(call.stream, dbias.data, dbias.bytes());
  }
  Correlation c{p, p.y, {{reduce::sums_of(dweight), reduce::sums_of(dbias)}}};
  if (const auto small = plan_small(c, device::shared_limit())) return launch(call.stream, *small);
  const int64_t max_parts =
      reduce::parts_that_fit(workspace.bytes(), dweight.elements() + dbias.elements(), c.type);
  const auto plan = plan_correlation(c, max_parts, device::shared_limit());
  const int64_t parts = plan ? plan->parts : general_parts(c, max_parts);
  const reduce::Partials partials(c.sums, parts, c.type, workspace.data);
  c.sums = partials.staged();
  plan ? launch(call.stream, c, *plan) : launch_general(call.stream, c, parts);
  partials.finish(call.stream);
}

}  // namespace jax_ops::dense
