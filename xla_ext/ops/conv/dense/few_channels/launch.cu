#include "device/launch.cuh"
#include "ops/conv/dense/few_channels/gather.cuh"
#include "ops/conv/dense/few_channels/spread.cuh"

namespace jax_ops::dense::few_channels {
namespace {

template <template <typename, bool> class Kernel, typename Plan>
void launch_as(device::Stream stream, Plan plan, const Fprop& p) {
  plan.wide.data = plan.x_is_thin ? p.y.data : p.x.data;
  plan.weight = p.weight, plan.epilogue = p.epilogue, plan.preactivation = p.preactivation;
  visit_narrow_float(plan.type, [&]<typename T>(T) {
    visit_flag(plan.wide.channels_last(), [&]<typename IsLast>(IsLast) {
      device::launch(stream, plan.grid, Kernel<T, IsLast::value>{plan});
    });
  });
}

}  // namespace

void SpreadFamily::launch(device::Stream stream, const Plan& plan, const Arguments& arguments) {
  Plan bound = plan;
  bound.thin.data = arguments.fprop.x.data;
  launch_as<SpreadKernel>(stream, bound, arguments.fprop);
}

void GatherFamily::launch(device::Stream stream, const Plan& plan, const Arguments& arguments) {
  const Fprop& p = arguments.fprop;
  const Wgrad& c = arguments.wgrad;
  Plan bound = plan;
  if (plan.half_floats) bound.result = plan.x_is_thin ? p.x.data : p.y.data;
  bound.thin.data = plan.x_is_thin ? c.x.data : c.dy.data;
  arguments.split_k(stream, plan.splits, [&](const reduce::SumPair& sums) {
    bound.sums = sums;
    launch_as<GatherKernel>(stream, bound, p);
  });
}

}  // namespace jax_ops::dense::few_channels
