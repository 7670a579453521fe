#include "device/launch.cuh"
#include "ops/depthwise/near.cuh"

namespace jax_ops::depthwise {
namespace {

template <template <typename, int> class Kernel>
void launch_near(device::Stream stream, const Convolution& conv, const NearPlan& plan,
                 const Arrays& arrays) {
  visit_flag(conv.type == Type::kF16, [&]<typename IsF16>(IsF16) {
    using T = std::conditional_t<IsF16::value, f16, bf16>;
    visit_index<std::size(kNearReaches)>(plan.shape, [&]<typename Index>(Index) {
      device::launch(stream, plan.grid, Kernel<T, Index::value>{conv, plan, arrays});
    });
  });
}

}  // namespace

void launch_forward(device::Stream stream, const Convolution& conv, const NearPlan& plan,
                    const Arrays& arrays) {
  launch_near<NearForward>(stream, conv, plan, arrays);
}

void launch_backward(device::Stream stream, const Convolution& conv, const NearPlan& plan,
                     const Arrays& arrays) {
  launch_near<NearBackward>(stream, conv, plan, arrays);
}

}  // namespace jax_ops::depthwise
