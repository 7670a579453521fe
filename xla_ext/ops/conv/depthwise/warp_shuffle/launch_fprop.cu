#include "ops/conv/depthwise/common/launch.cuh"
#include "ops/conv/depthwise/warp_shuffle/fprop.cuh"

namespace jax_ops::depthwise::warp_shuffle {

template <typename T, int kShape>
using PlainFprop = FpropKernel<T, kShape, false>;

void Family::launch(device::Stream stream, const Plan& plan, const Arguments& arguments) {
  if (arguments.is_fused) return launch_fused(stream, plan, arguments);
  if (arguments.pass != Pass::kFprop) return launch_backward(stream, plan, arguments);
  launch_variant<PlainFprop, std::size(kWindowShapes)>(stream, plan, plan.shape, arguments);
}

}  // namespace jax_ops::depthwise::warp_shuffle
