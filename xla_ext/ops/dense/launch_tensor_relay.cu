#include "ops/dense/launch.cuh"
#include "ops/dense/relay.cuh"

namespace jax_ops::dense {
namespace {

template <int N, bool kLast>
void launch_relay(device::Stream stream, const RelayPlan& plan) {
  const Product& p = plan.product;
  Relay<N, kLast> kernel{plan};
  kernel.x_map = map_of(p, p.x, p.channels, {plan.pitch * p.element_bytes, plan.lines});
  if (plan.correlates) {
    kernel.input_map = map_of(p, plan.input, p.outs,
                              {(kLast ? N : kTileRows) * p.element_bytes, kLast ? kTileRows : N});
  }
  device::launch(stream, plan.grid, kernel);
}

template <int N>
void launch_relay(device::Stream stream, const RelayPlan& plan) {
  plan.product.x.channels_last() ? launch_relay<N, true>(stream, plan)
                                 : launch_relay<N, false>(stream, plan);
}

}  // namespace

void launch(device::Stream stream, RelayPlan plan, const reduce::SumPair& staged) {
  plan.sums = staged;
  if (plan.columns == 32) return launch_relay<32>(stream, plan);
  plan.columns == 64 ? launch_relay<64>(stream, plan) : launch_relay<128>(stream, plan);
}

}  // namespace jax_ops::dense
