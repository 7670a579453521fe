#pragma once

#include "device/launch.cuh"
#include "ops/conv/depthwise/problem.h"

namespace jax_ops::depthwise {

// Launches Kernel<the type of x, index>, where `index` is below kCount.
template <template <typename, int> class Kernel, int kCount, bool kOnly16Bit = false, typename Plan>
void launch_variant(device::Stream stream, const Plan& plan, int index,
                    const Arguments& arguments) {
  visit_narrow_float(arguments.conv.type, [&]<typename T>(T) {
    if constexpr (sizeof(T) == 2 || !kOnly16Bit)
      visit_index<kCount>(index, [&]<typename Index>(Index) {
        arguments.split_k(stream, plan.parts, [&](const FusedArrays& arrays) {
          device::launch(stream, plan.grid, Kernel<T, Index::value>{arguments.conv, plan, arrays});
        });
      });
  });
}

}  // namespace jax_ops::depthwise
