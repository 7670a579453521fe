#include "ops/conv/depthwise/common/launch.cuh"
#include "ops/conv/depthwise/sm90_banded/kernel.cuh"

namespace jax_ops::depthwise::sm90_banded {

namespace {

template <typename T, int kIndex>
using Variant = Kernel<T, kIndex / 4, kIndex / 2 % 2, kIndex % 2, false>;
template <typename T, int kIndex>
using Fused = Kernel<T, kIndex / 4, kIndex / 2 % 2, kIndex % 2, true>;

}  // namespace

void Family::launch(device::Stream stream, const Plan& either, const Arguments& arguments) {
  if (const auto* other = std::get_if<LongPlan>(&either))
    return launch_long(stream, *other, arguments);
  const TilePlan& plan = std::get<TilePlan>(either);
  const int index =
      4 * plan.shape + 2 * arguments.conv.channels_last + (arguments.pass != Pass::kFprop);
  if (arguments.is_fused)
    return launch_variant<Fused, 4 * kFusedShapes, true>(stream, plan, index, arguments);
  launch_variant<Variant, 4 * std::size(kBandSteps), true>(stream, plan, index, arguments);
}

}  // namespace jax_ops::depthwise::sm90_banded
