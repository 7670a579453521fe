#include "ops/conv/depthwise/common/launch.cuh"
#include "ops/conv/depthwise/sm90_banded/kernel.cuh"

namespace jax_ops::depthwise::sm90_banded {

namespace {

template <typename T, int kIndex>
using Variant = Kernel<T, kIndex / 4, kIndex / 2 % 2, kIndex % 2>;

}  // namespace

void Family::launch(device::Stream stream, const Plan& plan, const Arguments& arguments) {
  const int index =
      4 * plan.shape + 2 * arguments.conv.channels_last + (arguments.pass != Pass::kFprop);
  launch_variant<Variant, 4 * std::size(kBandSteps), true>(stream, plan, index, arguments);
}

}  // namespace jax_ops::depthwise::sm90_banded
