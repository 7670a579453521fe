#include "device/launch.cuh"
#include "ops/conv/depthwise/sm90_banded/long.cuh"

namespace jax_ops::depthwise::sm90_banded {

void launch_long(device::Stream stream, const LongPlan& plan, const Arguments& arguments) {
  const Convolution& conv = arguments.conv;
  visit_narrow_float(conv.type, [&]<typename T>(T) {
    device::launch(stream, plan.signal.grid,
                   LongKernel<T, false>{conv, plan.signal, arguments.arrays});
    if (!plan.wgrad.grid.blocks) return;
    arguments.split_k(stream, plan.wgrad.splits, [&](const Arrays& arrays) {
      device::launch(stream, plan.wgrad.grid, LongKernel<T, true>{conv, plan.wgrad, arrays});
    });
  });
}

}  // namespace jax_ops::depthwise::sm90_banded
