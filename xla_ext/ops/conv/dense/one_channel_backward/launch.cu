#include "ops/conv/dense/common/launch.cuh"
#include "ops/conv/dense/one_channel_backward/kernel.cuh"

namespace jax_ops::dense::one_channel_backward {

void Family::launch(device::Stream stream, const Plan& plan, const Arguments& arguments) {
  const Wgrad& c = arguments.wgrad;
  visit_narrow_float(c.type, [&]<typename T>(T) {
    Kernel<T> kernel{c, plan, arguments.fprop.weight, static_cast<T*>(arguments.fprop.x.data)};
    use_boxes(kernel.plan, kernel.plan.dy_boxes, 1, device::current_gpu().is_hopper, kernel.dy_map,
              c, c.dy, c.outs);
    arguments.split_k(stream, plan.splits, [&](const reduce::SumPair& sums) {
      kernel.c.sums = sums;
      device::launch(stream, plan.grid, kernel);
    });
  });
}

}  // namespace jax_ops::dense::one_channel_backward
