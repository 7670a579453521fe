#include "ops/conv/dense/common/launch.cuh"
#include "ops/conv/dense/sm90_resident_tf32/kernel.cuh"

namespace jax_ops::dense::sm90_resident_tf32 {
namespace {

template <int N, bool kLast, bool kFused>
void launch_as(device::Stream stream, const Plan& plan) {
  const Fprop& p = plan.fprop;
  Kernel<N, kLast, kFused> kernel{plan};
  const BoxShape stage{plan.pitch * p.element_bytes, plan.lines};
  kernel.x_map = map_of(p, p.x, p.channels, stage);
  if (Signal like_dy = p.x; plan.pullback) {
    like_dy.data = const_cast<void*>(plan.pullback.preactivation);
    kernel.preactivation_map = map_of(p, like_dy, p.channels, stage);
  }
  if (plan.has_wgrad) {
    kernel.input_map = map_of(p, plan.input, p.outs,
                              {(kLast ? N : kTileRows) * p.element_bytes, kLast ? kTileRows : N});
  }
  device::launch(stream, plan.grid, kernel);
}

template <int N>
void launch_as(device::Stream stream, const Plan& plan) {
  visit_flag(plan.is_fused(), [&]<typename Fused>(Fused) {
    plan.fprop.x.channels_last() ? launch_as<N, true, Fused::value>(stream, plan)
                                 : launch_as<N, false, Fused::value>(stream, plan);
  });
}

}  // namespace

void Family::launch(device::Stream stream, const Plan& chosen, const Arguments& arguments) {
  Plan plan = chosen;
  plan.fprop = plan.has_wgrad ? dgrad_phases(arguments.fprop).front() : arguments.fprop;
  plan.input = arguments.wgrad.x, plan.pullback = arguments.pullback;
  arguments.split_k(stream, plan.splits, [&](const reduce::SumPair& sums) {
    plan.sums = sums;
    if (plan.columns == 32) return launch_as<32>(stream, plan);
    plan.columns == 64 ? launch_as<64>(stream, plan) : launch_as<128>(stream, plan);
  });
}

}  // namespace jax_ops::dense::sm90_resident_tf32
