#include "ops/conv/dense/sm90_specialized/wgrad.cuh"

namespace jax_ops::dense::sm90_specialized {

void WgradFamily::launch(device::Stream stream, const Plan& chosen, const Arguments& arguments) {
  arguments.split_k(stream, chosen.splits, [&](const reduce::SumPair& sums) {
    Plan plan = chosen;
    plan.x.data = arguments.wgrad.x.data, plan.dy.data = arguments.wgrad.dy.data, plan.sums = sums;
    visit_index<std::size(kTileShapes)>(plan.shape, [&]<typename Index>(Index) {
      device::launch(stream, plan.grid, WgradKernel<Index::value>{plan});
    });
  });
}

}  // namespace jax_ops::dense::sm90_specialized
