#include "ops/conv/dense/common/launch.cuh"
#include "ops/conv/dense/multistage/wgrad.cuh"

namespace jax_ops::dense::multistage {

void WgradFamily::launch(device::Stream stream, const Plan& plan, const Arguments& arguments) {
  const Wgrad& c = arguments.wgrad;
  visit_narrow_float(c.type, [&]<typename T>(T) {
    visit_index<std::size(kShapes)>(plan.shape, [&]<typename Index>(Index) {
      using Kernel = WgradKernel<T, Index::value>;
      Kernel kernel{c, plan};
      const bool boxes = device::current_gpu().is_hopper;
      use_boxes(kernel.plan, kernel.plan.input.boxes, plan.input.segments, boxes, kernel.x_map, c,
                c.x, c.channels);
      use_boxes(kernel.plan, kernel.plan.dy_boxes, 1, boxes, kernel.dy_map, c, c.dy, c.outs);
      arguments.split_k(stream, plan.splits, [&](const reduce::SumPair& sums) {
        kernel.c.sums = sums;
        device::launch(stream, plan.grid, kernel);
      });
    });
  });
}

}  // namespace jax_ops::dense::multistage
