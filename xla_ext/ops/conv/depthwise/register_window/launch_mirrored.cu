#include "ops/conv/depthwise/common/launch.cuh"
#include "ops/conv/depthwise/register_window/mirrored.cuh"

namespace jax_ops::depthwise::register_window {

void launch_mirrored(device::Stream stream, const Plan& plan, const Arguments& arguments) {
  Arguments reversed = arguments;
  reversed.conv = mirrored(arguments.conv);
  launch_variant<MirroredKernel, std::size(kMirroredShapes)>(stream, plan, plan.shape, reversed);
}

}  // namespace jax_ops::depthwise::register_window
