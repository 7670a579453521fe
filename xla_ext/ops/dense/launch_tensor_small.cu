#include "device/launch.cuh"
#include "ops/dense/small.cuh"

namespace jax_ops::dense {

void launch(device::Stream stream, const SmallPlan& plan) {
  visit_index<kSmallShapes>(plan.shape, [&]<typename Index>(Index) {
    device::launch(stream, plan.grid, Small<Index::value>{plan});
  });
}

}  // namespace jax_ops::dense
