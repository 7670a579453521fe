#include "ops/clip/plan.h"
#include "ops/reduce/buffers.h"

namespace jax_ops::clip {
namespace {

Input array_input(const char* name, const Buffer& buffer, const Buffer& result) {
  buffer.expect_type(name, result.type);
  return Input::of(name, buffer.data, buffer.shape, result.shape);
}

// A bound that is not an operand comes as the attributes <name>_bits and <name>_absent.
Input bound_input(const Call& call, size_t slot, const std::string& name, const Buffer& result) {
  if (call.operands[slot]) return array_input(name.c_str(), call.operands[slot], result);
  Input input;
  input.constant = call.raw_integer(name + "_bits");
  if (result.element_bytes < 8) input.constant &= (uint64_t{1} << 8 * result.element_bytes) - 1;
  input.absent = call.flag(name + "_absent");
  return input;
}

Inputs read_inputs(const Call& call, const Buffer& result) {
  Inputs inputs{array_input("x", call.operand(0, "x"), result), bound_input(call, 1, "min", result),
                bound_input(call, 2, "max", result)};
  const Buffer &low = call.operands[1], &high = call.operands[2];
  inputs.alike = low && high && low.shape == high.shape && !inputs.low.whole;
  return inputs;
}

}  // namespace

// (x, min?, max?) -> (y)
void handle_forward(const Call& call) {
  call.expect_slots(3, 1, {.operands = {0, 1, 2}, .results = {0}});
  const Buffer& y = call.result(0, "y");
  launch_forward(call.stream, y.type, y.elements(), read_inputs(call, y), y.data);
}

// (x, min?, max?, dy) -> (dx?, dmin?, dmax?, summed dmin?, summed dmax?, workspace?)
// The first three results have dy's shape. The summed ones have one shape between them.
void handle_backward(const Call& call) {
  call.expect_slots(4, 6, {.operands = {0, 1, 2, 3}, .results = {0, 1, 2}});
  const Buffer& dy = call.operand(3, "dy");
  Inputs inputs = read_inputs(call, dy);
  const std::vector<Buffer>& out = call.results;
  for (int i = 0; i < 3; ++i) out[i].expect_like("a full-size gradient", dy);
  const Cotangents cotangents{dy.data, out[0].data, out[1].data, out[2].data};
  if (!out[3] && !out[4]) {
    return launch_backward(call.stream, dy.type, dy.elements(), inputs, cotangents);
  }

  const Shape summed = (out[3] ? out[3] : out[4]).shape;
  require(summed.broadcasts_to(dy.shape), "dy ", dy.shape, " does not sum to ", summed);
  for (int i : {3, 4}) {
    reduce::expect_sum_of("a summed gradient", out[i], dy.type);
    out[i].expect_shape("a summed gradient", summed);
    if (dy.elements() == 0) device::fill_zero(call.stream, out[i].data, out[i].bytes());
  }
  if (dy.elements() == 0) return;
  inputs.fixed =
      call.operands[1].shape.broadcasts_to(summed) && call.operands[2].shape.broadcasts_to(summed);
  const reduce::Plan plan = reduce::make_plan(dy.shape, summed, dy.type, dy.element_bytes, 2,
                                              out[5].bytes(), device::current_gpu());
  const reduce::Partials partials({{reduce::sums_of(out[3]), reduce::sums_of(out[4])}}, plan.parts,
                                  dy.type, out[5].data);
  launch_backward(call.stream, dy.type, plan, inputs, cotangents, partials.staged());
  partials.finish(call.stream);
}

}  // namespace jax_ops::clip
