#include "ops/depthwise/launch.cuh"
#include "ops/depthwise/slide_backward.cuh"

namespace jax_ops::depthwise {

void launch_backward(device::Stream stream, const Convolution& conv, const SlidePlan& plan,
                     const Arrays& arrays) {
  launch_shaped<SlideBackward, std::size(kSlideShapes)>(stream, conv, plan, arrays);
}

}  // namespace jax_ops::depthwise
