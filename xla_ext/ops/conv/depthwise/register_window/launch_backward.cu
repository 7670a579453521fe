#include "ops/conv/depthwise/common/launch.cuh"
#include "ops/conv/depthwise/register_window/backward.cuh"

namespace jax_ops::depthwise::register_window {

void launch_backward(device::Stream stream, const Plan& plan, const Arguments& arguments) {
  launch_variant<BackwardKernel, std::size(kBackwardShapes)>(stream, plan, plan.shape, arguments);
}

}  // namespace jax_ops::depthwise::register_window
