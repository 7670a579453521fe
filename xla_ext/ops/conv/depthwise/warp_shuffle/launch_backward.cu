#include "ops/conv/depthwise/common/launch.cuh"
#include "ops/conv/depthwise/warp_shuffle/backward.cuh"

namespace jax_ops::depthwise::warp_shuffle {

template <typename T, int kShape>
using PlainBackward = BackwardKernel<T, kShape, false>;

void launch_backward(device::Stream stream, const Plan& plan, const Arguments& arguments) {
  launch_variant<PlainBackward, std::size(kWindowShapes)>(stream, plan, plan.shape, arguments);
}

}  // namespace jax_ops::depthwise::warp_shuffle
