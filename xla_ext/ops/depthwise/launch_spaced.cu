#include "device/launch.cuh"
#include "ops/depthwise/spaced.cuh"

namespace jax_ops::depthwise {

void launch_forward(device::Stream stream, const Convolution& conv, const SpacedPlan& plan,
                    const Arrays& arrays) {
  visit_narrow_float(conv.type, [&]<typename T>(T) {
    device::launch(stream, plan.grid, SpacedForward<T>{conv, plan, arrays});
  });
}

void launch_backward(device::Stream stream, const Convolution& conv, const SpacedPlan& plan,
                     const Arrays& arrays) {
  visit_narrow_float(conv.type, [&]<typename T>(T) {
    device::launch(stream, plan.grid, SpacedBackward<T>{conv, plan, arrays});
  });
}

}  // namespace jax_ops::depthwise
