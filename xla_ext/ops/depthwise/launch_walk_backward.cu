#include "ops/depthwise/launch.cuh"
#include "ops/depthwise/walk_backward.cuh"

namespace jax_ops::depthwise {

void launch_backward(device::Stream stream, const Convolution& conv, const WalkPlan& plan,
                     const Arrays& arrays) {
  launch_shaped<WalkBackward, std::size(kWalkBackward)>(stream, conv, plan, arrays);
}

}  // namespace jax_ops::depthwise
