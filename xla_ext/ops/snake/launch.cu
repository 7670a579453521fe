#include "ops/elementwise/kernel.cuh"
#include "ops/reduce/launch.cuh"
#include "ops/snake/sources.cuh"

namespace jax_ops::snake {

void launch_forward(device::Stream stream, Type type, int64_t elements, const Inputs& inputs,
                    void* y) {
  constexpr int kVectors = 3;  // its registers leave room for few threads
  visit_narrow_float(type, [&]<typename T>(T) {
    device::launch(
        stream, elementwise::grid_for(ceil_div(elements, kVectors) * sizeof(T)),
        elementwise::Kernel<Forward<T>, kVectors>{elements, {static_cast<T*>(y), inputs}});
  });
}

void launch_backward(device::Stream stream, Type type, const reduce::Plan& plan,
                     const Inputs& inputs, const Cotangents& cotangents,
                     const reduce::SumPair& sums) {
  visit_narrow_float(type, [&]<typename T>(T) {
    reduce::launch_sums(stream, plan, Backward<T>{cotangents, inputs}, sums);
  });
}

}  // namespace jax_ops::snake
