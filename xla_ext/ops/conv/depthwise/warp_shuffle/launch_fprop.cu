#include "ops/conv/depthwise/common/launch.cuh"
#include "ops/conv/depthwise/warp_shuffle/fprop.cuh"

namespace jax_ops::depthwise::warp_shuffle {

void Family::launch(device::Stream stream, const Plan& plan, const Arguments& arguments) {
  if (arguments.pass != Pass::kFprop) return launch_backward(stream, plan, arguments);
  launch_variant<FpropKernel, std::size(kWindowShapes)>(stream, plan, plan.shape, arguments);
}

}  // namespace jax_ops::depthwise::warp_shuffle
