#include "ops/conv/depthwise/common/launch.cuh"
#include "ops/conv/depthwise/direct/causal.cuh"
#include "ops/conv/depthwise/direct/spaced.cuh"

namespace jax_ops::depthwise::direct {
namespace {

// The lowest bit of each index says whether the pass is backward.
template <typename T, int kIndex>
using Spaced = std::conditional_t<kIndex, SpacedBackward<T>, SpacedFprop<T>>;
template <typename T, int kIndex>
using Causal =
    std::conditional_t<kIndex % 2, CausalBackward<T, kIndex / 2>, CausalFprop<T, kIndex / 2>>;

}  // namespace

void Family::launch(device::Stream stream, const Plan& plan, const Arguments& arguments) {
  const int backward = arguments.pass != Pass::kFprop, counted = !!arguments.arrays.taps.data;
  if (plan.window == Window::kCausal)
    return launch_variant<Causal, 4>(stream, plan, 2 * counted + backward, arguments);
  launch_variant<Spaced, 2>(stream, plan, backward, arguments);
}

}  // namespace jax_ops::depthwise::direct
