#include "ops/dense/ring_correlation.cuh"

namespace jax_ops::dense {

void launch(device::Stream stream, const Correlation& c, RingCorrelationPlan plan) {
  plan.x.data = c.x.data, plan.dy.data = c.dy.data, plan.sums = c.sums;
  visit_index<std::size(kRingShapes)>(plan.shape, [&]<typename Index>(Index) {
    device::launch(stream, plan.grid, RingCorrelation<Index::value>{plan});
  });
}

}  // namespace jax_ops::dense
