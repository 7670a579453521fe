#include "ops/depthwise/launch.cuh"
#include "ops/depthwise/slide_forward.cuh"

namespace jax_ops::depthwise {

void launch_forward(device::Stream stream, const Convolution& conv, const SlidePlan& plan,
                    const Arrays& arrays) {
  launch_shaped<SlideForward, std::size(kSlideShapes)>(stream, conv, plan, arrays);
}

}  // namespace jax_ops::depthwise
