#include "device/launch.cuh"
#include "ops/depthwise/general_backward.cuh"
#include "ops/depthwise/general_forward.cuh"
#include "ops/depthwise/step.cuh"

namespace jax_ops::depthwise {

void launch_forward(device::Stream stream, const Convolution& conv, const GeneralPlan& plan,
                    const Arrays& arrays) {
  visit_float(conv.type, [&]<typename T>(T) {
    device::launch(stream, plan.grid, GeneralForward<T>{conv, plan, arrays});
  });
}

void launch_backward(device::Stream stream, const Convolution& conv, const GeneralPlan& plan,
                     const Arrays& arrays) {
  visit_float(conv.type, [&]<typename T>(T) {
    device::launch(stream, plan.grid, GeneralBackward<T>{conv, plan, arrays});
  });
}

void launch_step(device::Stream stream, const Convolution& conv, const Arrays& arrays,
                 void* next_state) {
  const int64_t tiles = ceil_div(conv.channels, kStepThreads),
                row_tiles = ceil_div(conv.batch, kStepRows);
  const int64_t bytes = kStepRows * kStepThreads * conv.pad * conv.element_bytes;
  const bool staged = !conv.channels_last && bytes <= 32 << 10 &&
                      conv.channels * conv.element_bytes % kVectorBytes == 0;
  visit_float(conv.type, [&]<typename T>(T) {
    device::launch(
        stream, {conv.groups * row_tiles * tiles, kStepThreads, staged ? int(bytes) : 0},
        Step<T>{conv, SmallDivider(tiles), SmallDivider(row_tiles), SmallDivider(conv.dilation),
                staged, static_cast<T*>(next_state), arrays});
  });
}

}  // namespace jax_ops::depthwise
