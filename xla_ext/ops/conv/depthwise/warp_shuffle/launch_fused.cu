#include "ops/conv/depthwise/common/launch.cuh"
#include "ops/conv/depthwise/warp_shuffle/backward.cuh"
#include "ops/conv/depthwise/warp_shuffle/fprop.cuh"

namespace jax_ops::depthwise::warp_shuffle {
namespace {

template <typename T, int kIndex>
using Fused = std::conditional_t<kIndex % 2, BackwardKernel<T, kIndex / 2, true>,
                                 FpropKernel<T, kIndex / 2, true>>;

}  // namespace

void launch_fused(device::Stream stream, const Plan& plan, const Arguments& arguments) {
  launch_variant<Fused, 2 * kFusedShapes>(
      stream, plan, 2 * plan.shape + (arguments.pass != Pass::kFprop), arguments);
}

}  // namespace jax_ops::depthwise::warp_shuffle
