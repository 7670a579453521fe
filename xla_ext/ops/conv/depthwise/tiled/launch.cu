#include "ops/conv/depthwise/common/launch.cuh"
#include "ops/conv/depthwise/tiled/backward.cuh"
#include "ops/conv/depthwise/tiled/fprop.cuh"

namespace jax_ops::depthwise::tiled {

void Family::launch(device::Stream stream, const Plan& plan, const Arguments& arguments) {
  const bool last = arguments.conv.channels_last;
  if (arguments.pass == Pass::kFprop)
    return launch_variant<FpropKernel, 2>(stream, plan, last, arguments);
  launch_variant<BackwardKernel, 2>(stream, plan, last, arguments);
}

}  // namespace jax_ops::depthwise::tiled
