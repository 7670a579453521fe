#include <cstdlib>

#include "ffi/convolution.h"
#include "ops/dense/route.h"
#include "ops/reduce/buffers.h"

namespace jax_ops::dense {
namespace {

// The switch that cuDNN and cuBLAS obey.
bool is_tf32_off() {
  const char* value = std::getenv("NVIDIA_TF32_OVERRIDE");
  return value && std::string_view(value) == "0";
}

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
  Product p = product_of(conv, sets);
  p.x.data = x.data, p.y.data = y.data, p.exact = call.flag("exact") || is_tf32_off();
  p.x.group_stride = groups.stride("x", x, signal_shape(conv, conv.channels, conv.length));
  p.y.group_stride = groups.stride("y", y, signal_shape(conv, conv.out_channels, conv.out_length));
  return p;
}

void read_parameters(Product& p, const Groups& groups, const Buffer& weight, const Buffer& bias,
                     int64_t biases) {
  expect_parameter("weight", weight, p.type);
  expect_parameter("bias", bias, p.type);
  p.weight = read_operand("weight", groups, weight, {p.sets * p.outs, p.channels, p.taps});
  p.bias = read_operand("bias", groups, bias, {biases});
}

Gpu current_gpu() { return {device::shared_limit(), is_hopper()}; }

void run(const Call& call, const ProductRoute& route, const Buffer& workspace) {
  const Product& p = route.product;
  const auto& plan = route.plan;
  if (const auto* small = std::get_if<SmallPlan>(&plan)) return launch(call.stream, *small);
  if (const auto* spread = std::get_if<SpreadPlan>(&plan)) return launch(call.stream, *spread);
  if (const auto* gather = std::get_if<GatherPlan>(&plan)) return launch(call.stream, *gather, {});
  if (const auto* slim = std::get_if<SlimPlan>(&plan)) return launch(call.stream, *slim, {});
  if (const auto* relay = std::get_if<RelayPlan>(&plan)) return launch(call.stream, *relay, {});
  if (const auto* resident = std::get_if<ResidentPlan>(&plan))
    return launch(call.stream, p, *resident, workspace.data);
  if (const auto* ring = std::get_if<RingProductPlan>(&plan))
    return launch(call.stream, p, *ring, workspace.data);
  const auto* tiled = std::get_if<ProductPlan>(&plan);
  tiled ? launch(call.stream, p, *tiled, workspace.data) : launch_general(call.stream, p);
}

// `p` is the convolution from dx to dy.
void run_transposed(const Call& call, const Product& p, const Buffer& dx, const Buffer& workspace) {
  for (const ProductRoute& part : route_transposed(p, workspace.bytes(), current_gpu())) {
    const bool zeros = part.product.taps == 0 && !part.product.bias.data;
    zeros ? device::fill_zero(call.stream, dx.data, dx.bytes()) : run(call, part, workspace);
  }
}

Correlation read_correlation(const Product& p, const Groups& groups, const Buffer& dweight,
                             const Buffer& dbias) {
  expect_parameter("dweight", dweight, p.type);
  expect_parameter("dbias", dbias, p.type);
  groups.expect("dweight", dweight, std::vector{p.sets * p.outs, p.channels, p.taps});
  groups.expect("dbias", dbias, std::vector{p.sets * p.outs});
  return {p, p.y, {{reduce::sums_of(dweight), reduce::sums_of(dbias)}}};
}

int64_t max_parts(const Correlation& c, const Buffer& workspace) {
  return reduce::parts_that_fit(workspace.bytes(), c.sums.of[0].count + c.sums.of[1].count, c.type);
}

// `start` launches a kernel that leaves the correlation's sums in `parts` parts.
template <typename Start>
void sum_in_parts(const Call& call, Correlation c, int64_t parts, const Buffer& workspace,
                  Start start) {
  const reduce::Partials partials(c.sums, parts, c.type, workspace.data);
  c.sums = partials.staged();
  start(c);
  partials.finish(call.stream);
}

template <typename Plan>
void run(const Call& call, const Correlation& c, const Plan& plan, const Buffer& workspace) {
  sum_in_parts(call, c, plan.parts, workspace,
               [&](const Correlation& staged) { launch(call.stream, plan, staged.sums); });
}

void run(const Call& call, const Correlation& c, const Buffer& workspace) {
  const auto chosen = route(c, max_parts(c, workspace), current_gpu()).plan;
  if (const auto* small = std::get_if<SmallPlan>(&chosen)) return launch(call.stream, *small);
  if (const auto* gather = std::get_if<GatherPlan>(&chosen))
    return run(call, c, *gather, workspace);
  if (const auto* ring = std::get_if<RingCorrelationPlan>(&chosen)) {
    return sum_in_parts(call, c, ring->parts, workspace,
                        [&](const Correlation& staged) { launch(call.stream, staged, *ring); });
  }
  const auto* plan = std::get_if<CorrelationPlan>(&chosen);
  const int64_t parts = plan ? plan->parts : general_parts(c, max_parts(c, workspace));
  sum_in_parts(call, c, parts, workspace, [&](const Correlation& staged) {
    plan ? launch(call.stream, staged, *plan) : launch_general(call.stream, staged, parts);
  });
}

void fill_zeros(const Call& call, std::initializer_list<Buffer> results) {
  for (const Buffer& result : results) device::fill_zero(call.stream, result.data, result.bytes());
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
  const Buffer& workspace = call.results[2];
  if (y.elements() != 0) run(call, route_forward(p, workspace.bytes(), current_gpu()), workspace);
}

// (dy, weight, bias?) -> (dx, workspace?). With a bias, this is a transposed convolution.
void handle_input_gradient(const Call& call) {
  call.expect_slots(3, 2);
  const Buffer &dx = call.result(0, "dx"), &weight = call.operand(1, "weight");
  const Groups groups(dx, 3);
  Product p = read_product(call, groups, dx, call.operand(0, "dy"), weight);
  read_parameters(p, groups, weight, call.operands[2], p.sets * p.channels);
  if (dx.elements() == 0) return;
  run_transposed(call, p, dx, call.results[1]);
}

// (x, dy) -> (dweight, dbias?, workspace?)
void handle_weight_gradient(const Call& call) {
  call.expect_slots(2, 3);
  const Buffer &dweight = call.result(0, "dweight"), &dbias = call.results[1],
               &workspace = call.results[2];
  const Buffer& dy = call.operand(1, "dy");
  const Groups groups(dweight, 3);
  const Product p = read_product(call, groups, call.operand(0, "x"), dy, dweight);
  const Correlation c = read_correlation(p, groups, dweight, dbias);
  if (dy.elements() == 0 || p.groups == 0) return fill_zeros(call, {dweight, dbias});
  run(call, c, workspace);
}

// (x, weight, dy) -> (dx, dweight, dbias?, workspace?), in one kernel where there is one for both.
void handle_backward(const Call& call) {
  call.expect_slots(3, 4);
  const Buffer &x = call.operand(0, "x"), &weight = call.operand(1, "weight"),
               &dy = call.operand(2, "dy");
  const Buffer &dx = call.result(0, "dx"), &dweight = call.result(1, "dweight"),
               &dbias = call.results[2], &workspace = call.results[3];
  const Groups groups(dx, 3);
  const Correlation c =
      read_correlation(read_product(call, groups, x, dy, weight), groups, dweight, dbias);
  dx.expect_type("dx", x.type);
  groups.expect("dx", dx, groups.inner("x", x, 3));
  Product p = read_product(call, groups, dx, dy, weight);
  read_parameters(p, groups, weight, {}, 0);
  if (dy.elements() == 0 || dx.elements() == 0) {
    fill_zeros(call, {dx, dweight, dbias});
    if (dy.elements() != 0 && p.groups != 0) run(call, c, workspace);  // dbias needs no x
    return;
  }
  const auto both = route_backward(p, c, workspace.bytes(), max_parts(c, workspace), current_gpu());
  if (const auto* small = std::get_if<SmallPlan>(&both)) return launch(call.stream, *small);
  if (const auto* gather = std::get_if<GatherPlan>(&both)) return run(call, c, *gather, workspace);
  if (const auto* slim = std::get_if<SlimPlan>(&both)) return run(call, c, *slim, workspace);
  if (const auto* relay = std::get_if<RelayPlan>(&both)) return run(call, c, *relay, workspace);
  if (const auto* fan = std::get_if<FanPlan>(&both)) {
    return sum_in_parts(call, c, fan->parts, workspace, [&](const Correlation& staged) {
      launch(call.stream, staged, *fan, p.weight, dx.data);
    });
  }
  // dx comes last, so that the layer before finds some of it in L2.
  run(call, c, workspace);
  run_transposed(call, p, dx, workspace);
}

}  // namespace jax_ops::dense
