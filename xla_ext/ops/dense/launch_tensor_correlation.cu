#include "ops/dense/correlation.cuh"
#include "ops/dense/launch.cuh"

namespace jax_ops::dense {

void launch(device::Stream stream, const Correlation& c, const CorrelationPlan& plan) {
  visit_narrow_float(c.type, [&]<typename T>(T) {
    visit_index<std::size(kShapes)>(plan.shape, [&]<typename Index>(Index) {
      using Kernel = TensorCorrelation<T, Index::value>;
      Kernel kernel{c, plan};
      const bool boxes = device::runs_on_hopper<Kernel>();
      use_boxes(kernel.plan, kernel.plan.input.boxes, plan.input.segments, boxes, kernel.x_map, c,
                c.x, c.channels);
      use_boxes(kernel.plan, kernel.plan.dy_boxes, 1, boxes, kernel.dy_map, c, c.dy, c.outs);
      device::launch(stream, plan.grid, kernel);
    });
  });
}

}  // namespace jax_ops::dense
