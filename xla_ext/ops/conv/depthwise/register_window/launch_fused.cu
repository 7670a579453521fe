#include "ops/conv/depthwise/common/launch.cuh"
#include "ops/conv/depthwise/register_window/fused.cuh"

namespace jax_ops::depthwise::register_window {

void launch_fused(device::Stream stream, const Plan& plan, const Arguments& arguments) {
  if (arguments.pass == Pass::kFprop)
    return launch_variant<FusedFprop, std::size(kFusedFpropShapes)>(stream, plan, plan.shape,
                                                                    arguments);
  launch_variant<FusedBackward, std::size(kFusedBackwardShapes)>(stream, plan, plan.shape,
                                                                 arguments);
}

}  // namespace jax_ops::depthwise::register_window
