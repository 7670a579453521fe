#include "device/launch.cuh"
#include "ops/random/dropout.cuh"
#include "ops/random/uniform.cuh"

namespace jax_ops::random {

void launch(device::Stream stream, const Plan& plan, const Draws& draws, Type type,
            const UniformArrays& arrays) {
  visit_float(type, [&]<typename T>(T) {
    if (arrays.low.varies || arrays.high.varies) {
      device::launch(stream, plan.grid, Uniform<T, true>{plan, draws, arrays});
    } else {
      device::launch(stream, plan.grid, Uniform<T, false>{plan, draws, arrays});
    }
  });
}

void launch(device::Stream stream, const Plan& plan, const Draws& draws, Type x_type, Type y_type,
            const DropoutArrays& arrays) {
  const auto run = [&]<typename In, typename Out>(In, Out) {
    device::launch(stream, plan.grid, Dropout<In, Out>{plan, arrays, draws});
  };
  if (x_type == y_type) return visit_float(x_type, [&](auto both) { run(both, both); });
  if (x_type == Type::kF32) return visit_narrow_float(y_type, [&](auto out) { run(float{}, out); });
  require(y_type == Type::kF32, "x and y must have one type, or be a half type and float32");
  visit_narrow_float(x_type, [&](auto in) { run(in, float{}); });
}

}  // namespace jax_ops::random
