#include "ops/dense/fan.cuh"
#include "ops/dense/launch.cuh"

namespace jax_ops::dense {

void launch(device::Stream stream, const Correlation& c, const FanPlan& plan, const Operand& weight,
            void* dx) {
  visit_narrow_float(c.type, [&]<typename T>(T) {
    FanBackward<T> kernel{c, plan, weight, static_cast<T*>(dx)};
    use_boxes(kernel.plan, kernel.plan.dy_boxes, 1, device::runs_on_hopper<FanBackward<T>>(),
              kernel.dy_map, c, c.dy, c.outs);
    device::launch(stream, plan.grid, kernel);
  });
}

}  // namespace jax_ops::dense
