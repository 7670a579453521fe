#include "device/launch.cuh"
#include "ops/depthwise/general_backward.cuh"
#include "ops/depthwise/general_forward.cuh"
#include "ops/depthwise/general_mirrored.cuh"

namespace jax_ops::depthwise {

void launch_forward(device::Stream stream, const Convolution& conv, const GeneralPlan& plan,
                    const Arrays& arrays) {
  visit_float(conv.type, [&]<typename T>(T) {
    device::launch(stream, plan.grid, GeneralForward<T>{conv, plan, arrays});
  });
}

void launch_backward(device::Stream stream, const Convolution& conv, const GeneralPlan& plan,
                     const Arrays& arrays) {
  if (plan.mirrored)
    return device::launch(stream, plan.grid, GeneralMirrored<double>{conv, plan, arrays});
  visit_float(conv.type, [&]<typename T>(T) {
    device::launch(stream, plan.grid, GeneralBackward<T>{conv, plan, arrays});
  });
}

}  // namespace jax_ops::depthwise
