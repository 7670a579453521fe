#include "ops/conv/dense/common/launch.cuh"
#include "ops/conv/dense/multistage/fprop.cuh"

namespace jax_ops::dense::multistage {

void FpropFamily::launch(device::Stream stream, const Plan& plan, const Arguments& arguments) {
  const Fprop p = plan.folds ? *folded(arguments.fprop) : arguments.fprop;
  char* packed = static_cast<char*>(arguments.workspace);
  visit_narrow_float(p.type, [&]<typename T>(T) {
    constexpr int kThreads = PackWeights<T>::kThreads;
    const int columns = kShapes[plan.shape].columns;
    device::launch(
        stream, {ceil_div(plan.packed_bytes / kVectorBytes, kThreads), kThreads},
        PackWeights<T>{p, plan, SmallDivider(columns),
                       SmallDivider(plan.columns_bytes / kVectorBytes / columns), packed});
    visit_index<std::size(kShapes)>(plan.shape, [&]<typename Index>(Index) {
      using Kernel = FpropKernel<T, Index::value>;
      Kernel kernel{p, plan, packed};
      const bool boxes = device::current_gpu().is_hopper;
      use_boxes(kernel.plan, kernel.plan.input.boxes, plan.input.segments, boxes, kernel.x_map, p,
                p.x, p.channels);
      kernel.bulk_weights = boxes && plan.packed_bytes;
      kernel.plan.boxed_bytes += kernel.bulk_weights ? plan.columns_bytes : 0;
      kernel.plan.has_pieces |= !kernel.bulk_weights;
      device::launch(stream, plan.grid, kernel);
    });
  });
}

}  // namespace jax_ops::dense::multistage
