#include "ops/conv/depthwise/common/launch.cuh"
#include "ops/conv/depthwise/short_rows/kernels.cuh"

namespace jax_ops::depthwise::short_rows {

void Family::launch(device::Stream stream, const Plan& plan, const Arguments& arguments) {
  if (arguments.pass == Pass::kFprop)
    return launch_variant<FpropKernel, 1>(stream, plan, 0, arguments);
  launch_variant<BackwardKernel, 1>(stream, plan, 0, arguments);
}

}  // namespace jax_ops::depthwise::short_rows
