#include "ops/reduce/buffers.h"
#include "ops/reduce/plan.h"

namespace jax_ops::reduce {

// (x) -> (y, workspace?): sums x over the axes along which y would broadcast to it.
void handle(const Call& call) {
  call.expect_slots(1, 2);
  const Buffer &x = call.operand(0, "x"), &y = call.result(0, "y"), &workspace = call.results[1];
  expect_sum_of("y", y, x.type);
  require(y.shape.broadcasts_to(x.shape), "x ", x.shape, " does not sum to ", y.shape);
  if (x.elements() == 0) return device::fill_zero(call.stream, y.data, y.bytes());
  const Plan plan = make_plan(x.shape, y.shape, x.type, x.element_bytes, 1, workspace.bytes(),
                              device::current_gpu());
  const Partials partials({{sums_of(y), {}}}, plan.parts, x.type, workspace.data);
  launch(call.stream, plan, x.type, x.data, partials.staged());
  partials.finish(call.stream);
}

}  // namespace jax_ops::reduce
