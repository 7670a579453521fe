#include "ops/conv/dense/common/launch.cuh"
#include "ops/conv/dense/multistage/fprop.cuh"

namespace jax_ops::dense::multistage {

void pack_weights(device::Stream stream, const Fprop& p, const FpropPlan& plan, int columns,
                  void* workspace) {
  visit_narrow_float(p.type, [&]<typename T>(T) {
    constexpr int kThreads = PackWeights<T>::kThreads;
    device::launch(stream, {ceil_div(plan.packed_bytes / kVectorBytes, kThreads), kThreads},
                   PackWeights<T>{p, plan, SmallDivider(columns),
                                  SmallDivider(plan.columns_bytes / kVectorBytes / columns),
                                  static_cast<char*>(workspace)});
  });
}

void FpropFamily::launch(device::Stream stream, const Plan& plan, const Arguments& arguments) {
  const Fprop p = plan.folds ? *folded(arguments.fprop) : arguments.fprop;
  void* workspace = arguments.workspace;
  pack_weights(stream, p, plan, kShapes[plan.shape].columns, workspace);
  visit_narrow_float(p.type, [&]<typename T>(T) {
    visit_index<std::size(kShapes)>(plan.shape, [&]<typename Index>(Index) {
      using Kernel = FpropKernel<T, Index::value>;
      Kernel kernel{p, plan, static_cast<char*>(workspace)};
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
