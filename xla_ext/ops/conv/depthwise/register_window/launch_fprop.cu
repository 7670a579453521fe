#include "ops/conv/depthwise/common/launch.cuh"
#include "ops/conv/depthwise/register_window/fprop.cuh"

namespace jax_ops::depthwise::register_window {

void Family::launch(device::Stream stream, const Plan& plan, const Arguments& arguments) {
  if (arguments.is_fused) return launch_fused(stream, plan, arguments);
  if (plan.is_mirrored) return launch_mirrored(stream, plan, arguments);
  if (arguments.pass != Pass::kFprop) return launch_backward(stream, plan, arguments);
  launch_variant<FpropKernel, std::size(kFpropShapes)>(stream, plan, plan.shape, arguments);
}

}  // namespace jax_ops::depthwise::register_window
