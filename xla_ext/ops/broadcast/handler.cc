#include "ffi/call.h"
#include "ops/broadcast/plan.h"

namespace jax_ops::broadcast {

// (x) -> (y)
void handle(const Call& call) {
  call.expect_slots(1, 1);
  const Buffer &x = call.operand(0, "x"), &y = call.result(0, "y");
  require(x.same_type(y), "x and y differ in type");
  require(x.shape.broadcasts_to(y.shape), "x ", x.shape, " does not broadcast to ", y.shape);
  if (y.elements() == 0) return;
  const Plan plan = make_plan(x.shape, y.shape, x.element_bytes, device::current_gpu());
  launch(call.stream, plan, x.data, y.data);
}

}  // namespace jax_ops::broadcast
