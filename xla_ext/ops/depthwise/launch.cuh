// The tiled kernels are instantiated in one file each, so that they compile side by side.
#pragma once

#include "device/launch.cuh"
#include "ops/depthwise/plan.h"

namespace jax_ops::depthwise {

template <template <typename, int> class Kernel, int kShapes, typename Plan>
void launch_shaped(device::Stream stream, const Convolution& conv, const Plan& plan,
                   const Arrays& arrays) {
  visit_narrow_float(conv.type, [&]<typename T>(T) {
    visit_index<kShapes>(plan.shape, [&]<typename Index>(Index) {
      device::launch(stream, plan.grid, Kernel<T, Index::value>{conv, plan, arrays});
    });
  });
}

}  // namespace jax_ops::depthwise
