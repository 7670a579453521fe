#include "ops/conv/dense/sm90_specialized/fprop.cuh"

namespace jax_ops::dense::sm90_specialized {

void FpropFamily::launch(device::Stream stream, const Plan& chosen, const Arguments& arguments) {
  const Fprop& p = arguments.fprop;
  Plan plan = chosen;
  plan.x.data = p.x.data, plan.weights.source = p.weight;
  plan.stores.y = p.y.data, plan.stores.preactivation = p.preactivation;
  plan.stores.epilogue = p.epilogue, plan.stores.sources = p.sources;
  if (!p.epilogue.is_bare()) plan.stores.adjacent = 0;
  char* packed = static_cast<char*>(arguments.workspace);
  visit_flag(p.element_bytes == 2, [&]<typename IsHalf>(IsHalf) {
    constexpr int kBytes = IsHalf::value ? 2 : 4, kThreads = PackWeights<kBytes>::kThreads;
    const int count = plan.packed_bytes / plan.weights.bytes * plan.weights.terms.divisor() *
                      kTileShapes[plan.shape].columns;
    device::launch(stream, {ceil_div(count, kThreads), kThreads},
                   PackWeights<kBytes>{plan, SmallDivider(plan.stages), count, packed});
    visit_index<std::size(kTileShapes)>(plan.shape, [&]<typename Index>(Index) {
      device::launch(stream, plan.grid, FpropKernel<kBytes, Index::value>{plan, packed});
    });
  });
}

}  // namespace jax_ops::dense::sm90_specialized
