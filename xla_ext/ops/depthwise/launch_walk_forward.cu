#include "ops/depthwise/launch.cuh"
#include "ops/depthwise/walk_forward.cuh"

namespace jax_ops::depthwise {

void launch_forward(device::Stream stream, const Convolution& conv, const WalkPlan& plan,
                    const Arrays& arrays) {
  launch_shaped<WalkForward, std::size(kWalkForward)>(stream, conv, plan, arrays);
}

}  // namespace jax_ops::depthwise
