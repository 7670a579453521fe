#include "device/launch.cuh"
#include "ops/depthwise/short.cuh"

namespace jax_ops::depthwise {

void launch_forward(device::Stream stream, const Convolution& conv, const ShortPlan& plan,
                    const Arrays& arrays) {
  visit_narrow_float(conv.type, [&]<typename T>(T) {
    device::launch(stream, plan.grid, ShortForward<T>{conv, plan, arrays});
  });
}

void launch_backward(device::Stream stream, const Convolution& conv, const ShortPlan& plan,
                     const Arrays& arrays) {
  visit_narrow_float(conv.type, [&]<typename T>(T) {
    device::launch(stream, plan.grid, ShortBackward<T>{conv, plan, arrays});
  });
}

}  // namespace jax_ops::depthwise
