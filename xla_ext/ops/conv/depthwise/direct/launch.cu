#include "ops/conv/depthwise/common/launch.cuh"
#include "ops/conv/depthwise/direct/causal.cuh"
#include "ops/conv/depthwise/direct/near.cuh"
#include "ops/conv/depthwise/direct/spaced.cuh"

namespace jax_ops::depthwise::direct {

void CausalFamily::launch(device::Stream stream, const Plan& plan, const Arguments& arguments) {
  const bool counted = arguments.arrays.taps.data;
  if (arguments.pass == Pass::kFprop)
    return launch_variant<CausalFprop, 2>(stream, plan, counted, arguments);
  launch_variant<CausalBackward, 2>(stream, plan, counted, arguments);
}

void NearFamily::launch(device::Stream stream, const Plan& plan, const Arguments& arguments) {
  constexpr int kCount = std::size(kNearReaches);
  if (arguments.pass == Pass::kFprop)
    return launch_variant<NearFprop, kCount, true>(stream, plan, plan.shape, arguments);
  launch_variant<NearBackward, kCount, true>(stream, plan, plan.shape, arguments);
}

void SpacedFamily::launch(device::Stream stream, const Plan& plan, const Arguments& arguments) {
  if (arguments.pass == Pass::kFprop)
    return launch_variant<SpacedFprop, 1>(stream, plan, 0, arguments);
  launch_variant<SpacedBackward, 1>(stream, plan, 0, arguments);
}

}  // namespace jax_ops::depthwise::direct
