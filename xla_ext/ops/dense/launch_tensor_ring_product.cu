#include "ops/dense/ring_product.cuh"

namespace jax_ops::dense {

bool is_hopper() { return device::runs_on_hopper<PackRingWeights<2>>(); }

void launch(device::Stream stream, const Product& p, RingProductPlan plan, void* workspace) {
  plan.x.data = p.x.data, plan.weights.source = p.weight;
  plan.stores.y = p.y.data, plan.stores.before = p.before;
  plan.stores.bias = p.bias, plan.stores.activation = p.activation;
  if (p.activation.kind != Activation::kNone) plan.stores.adjacent = 0;
  char* packed = static_cast<char*>(workspace);
  visit_flag(p.element_bytes == 2, [&]<typename IsHalf>(IsHalf) {
    constexpr int kBytes = IsHalf::value ? 2 : 4, kThreads = PackRingWeights<kBytes>::kThreads;
    const int count = plan.packed_bytes / plan.weights.bytes * plan.weights.terms.divisor() *
                      kRingShapes[plan.shape].columns;
    device::launch(stream, {ceil_div(count, kThreads), kThreads},
                   PackRingWeights<kBytes>{plan, SmallDivider(plan.stages), count, packed});
    visit_index<std::size(kRingShapes)>(plan.shape, [&]<typename Index>(Index) {
      device::launch(stream, plan.grid, RingProduct<kBytes, Index::value>{plan, packed});
    });
  });
}

}  // namespace jax_ops::dense
