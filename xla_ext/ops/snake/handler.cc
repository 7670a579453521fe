#include "ops/reduce/buffers.h"
#include "ops/snake/plan.h"

namespace jax_ops::snake {
namespace {

Inputs read_inputs(const Call& call) {
  const Buffer &x = call.operand(0, "x"), &alpha = call.operand(1, "alpha"),
               &beta = call.operand(2, "beta");
  require(is_float(x.type) && x.type != Type::kF64, "x has the wrong element type");
  require(x.elements() > 0, "x is empty");
  alpha.expect_type("alpha", Type::kF32);
  beta.expect_like("beta", alpha);
  return {x.data, elementwise::Input::of("alpha", alpha.data, alpha.shape, x.shape), beta.data};
}

}  // namespace

// (x, alpha, beta) -> (y)
void handle_forward(const Call& call) {
  call.expect_slots(3, 1, {.operands = {0}, .results = {0}});
  if (!call.result(0, "y").elements()) return;
  const Inputs inputs = read_inputs(call);
  const Buffer& y = call.result(0, "y");
  y.expect_like("y", call.operands[0]);
  launch_forward(call.stream, y.type, y.elements(), inputs, y.data);
}

// (x, alpha, beta, dy, skip?) -> (dx?, dalpha, dbeta, workspace?)
void handle_backward(const Call& call) {
  call.expect_slots(5, 4, {.operands = {0, 3, 4}, .results = {0}});
  if (!call.result(1, "dalpha").elements()) return;
  const Inputs inputs = read_inputs(call);
  const Buffer &x = call.operands[0], &alpha = call.operands[1], &dy = call.operand(3, "dy");
  const Buffer &skip = call.operands[4], &dx = call.results[0], &workspace = call.results[3];
  const Buffer &dalpha = call.result(1, "dalpha"), &dbeta = call.result(2, "dbeta");
  dy.expect_like("dy", x), skip.expect_like("skip", x), dx.expect_like("dx", x);
  dalpha.expect_like("dalpha", alpha), dbeta.expect_like("dbeta", alpha);
  const reduce::Plan plan = reduce::make_plan(x.shape, alpha.shape, x.type, x.element_bytes, 2,
                                              workspace.bytes(), device::current_gpu());
  const reduce::Partials partials({{reduce::sums_of(dalpha), reduce::sums_of(dbeta)}}, plan.parts,
                                  x.type, workspace.data);
  launch_backward(call.stream, x.type, plan, inputs, {dy.data, skip.data, dx.data},
                  partials.staged());
  partials.finish(call.stream);
}

}  // namespace jax_ops::snake
