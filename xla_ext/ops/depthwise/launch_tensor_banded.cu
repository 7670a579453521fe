#include "ops/depthwise/banded.cuh"

namespace jax_ops::depthwise {
namespace {

template <bool kBackward>
void launch_banded(device::Stream stream, const Convolution& conv, const BandedPlan& plan,
                   const Arrays& arrays) {
  visit_flag(conv.type == Type::kF16, [&]<typename IsF16>(IsF16) {
    using T = std::conditional_t<IsF16::value, f16, bf16>;
    visit_flag(conv.channels_last, [&]<typename Last>(Last) {
      visit_index<std::size(kBandSteps)>(plan.shape, [&]<typename Index>(Index) {
        device::launch(stream, plan.grid,
                       Banded<T, Index::value, Last::value, kBackward>{conv, plan, arrays});
      });
    });
  });
}

}  // namespace

bool runs_banded() { return device::runs_on_hopper<Banded<bf16, 0, false, false>>(); }

void launch_forward(device::Stream stream, const Convolution& conv, const BandedPlan& plan,
                    const Arrays& arrays) {
  launch_banded<false>(stream, conv, plan, arrays);
}

void launch_backward(device::Stream stream, const Convolution& conv, const BandedPlan& plan,
                     const Arrays& arrays) {
  launch_banded<true>(stream, conv, plan, arrays);
}

}  // namespace jax_ops::depthwise
