#include "ops/clip/sources.cuh"
#include "ops/elementwise/kernel.cuh"
#include "ops/reduce/launch.cuh"

namespace jax_ops::clip {

void launch_forward(device::Stream stream, Type type, int64_t elements, const Inputs& inputs,
                    void* y) {
  visit_number(type, [&]<typename T>(T) {
    device::launch(stream, elementwise::grid_for(elements * sizeof(T)),
                   elementwise::Kernel<Forward<T>>{elements, {static_cast<T*>(y), inputs}});
  });
}

void launch_backward(device::Stream stream, Type type, int64_t elements, const Inputs& inputs,
                     const Cotangents& cotangents) {
  visit_float(type, [&]<typename T>(T) {
    device::launch(stream, elementwise::grid_for(elements * sizeof(T)),
                   elementwise::Kernel<Backward<T, false>>{elements, {cotangents, inputs}});
  });
}

void launch_backward(device::Stream stream, Type type, const reduce::Plan& plan,
                     const Inputs& inputs, const Cotangents& cotangents,
                     const reduce::SumPair& sums) {
  visit_float(type, [&]<typename T>(T) {
    if (inputs.fixed && inputs.x.whole && !cotangents.dlow && !cotangents.dhigh)
      return reduce::launch_sums(stream, plan, FixedBackward<T>{cotangents, inputs}, sums);
    reduce::launch_sums(stream, plan, Backward<T, true>{cotangents, inputs}, sums);
  });
}

}  // namespace jax_ops::clip
