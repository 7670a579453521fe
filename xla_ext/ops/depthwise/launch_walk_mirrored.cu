#include "ops/depthwise/launch.cuh"
#include "ops/depthwise/walk_mirrored.cuh"

namespace jax_ops::depthwise {

void launch_backward(device::Stream stream, const Convolution& conv, const MirroredPlan& plan,
                     const Arrays& arrays) {
  launch_shaped<WalkMirrored, std::size(kWalkMirrored)>(stream, mirrored(conv), plan, arrays);
}

}  // namespace jax_ops::depthwise
