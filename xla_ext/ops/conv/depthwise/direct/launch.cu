#include "ops/conv/depthwise/common/launch.cuh"
#include "ops/conv/depthwise/direct/causal.cuh"
#include "ops/conv/depthwise/direct/kernels.cuh"

namespace jax_ops::depthwise::direct {
namespace {

// The lowest bit of each index says whether the pass is backward.
template <typename T, int kIndex, typename Window>
using Kernel = std::conditional_t<kIndex % 2, BackwardKernel<T, Window>, FpropKernel<T, Window>>;
template <typename T, int kIndex>
using Near = Kernel<T, kIndex, NearWindow<T, kNearReaches[kIndex / 2], kIndex % 2>>;
template <typename T, int kIndex>
using Spaced = Kernel<T, kIndex, SpacedWindow<T, kIndex>>;
template <typename T, int kIndex>
using Causal =
    std::conditional_t<kIndex % 2, CausalBackward<T, kIndex / 2>, CausalFprop<T, kIndex / 2>>;

}  // namespace

void Family::launch(device::Stream stream, const Plan& plan, const Arguments& arguments) {
  const int backward = arguments.pass != Pass::kFprop, counted = !!arguments.arrays.taps.data;
  if (plan.window == Window::kCausal)
    return launch_variant<Causal, 4>(stream, plan, 2 * counted + backward, arguments);
  if (plan.window == Window::kSpaced)
    return launch_variant<Spaced, 2>(stream, plan, backward, arguments);
  launch_variant<Near, 2 * std::size(kNearReaches), true>(stream, plan, 2 * plan.shape + backward,
                                                          arguments);
}

}  // namespace jax_ops::depthwise::direct
