#include "ops/conv/dense/common/launch.cuh"
#include "ops/conv/dense/sm90_specialized/wgrad.cuh"

namespace jax_ops::dense::sm90_specialized {
namespace {

device::TensorMap map_of_quads(const Wgrad& c, Signal signal, int64_t channels,
                               const QuadPlan& plan, bool rounded) {
  const bool last = signal.channels_last();
  if (!last) signal.length *= kQuad, signal.channel_stride *= kQuad, channels /= kQuad;
  return map_of(c, signal, channels, {plan.pitch, plan.lines, last, rounded});
}

}  // namespace

void WgradFamily::launch(device::Stream stream, const Plan& plan, const Arguments& arguments) {
  const Wgrad& c = arguments.wgrad;
  visit_flag(c.x.channels_last(), [&]<typename Last>(Last) {
    visit_index<std::size(kWgradShapes)>(plan.shape, [&]<typename Index>(Index) {
      WgradKernel<Index::value, Last::value> kernel{c, plan,
                                                    map_of_quads(c, c.x, c.channels, plan.x, true),
                                                    map_of_quads(c, c.dy, c.outs, plan.dy, false)};
      arguments.split_k(stream, plan.splits, [&](const reduce::SumPair& sums) {
        kernel.c.sums = sums;
        device::launch(stream, plan.grid, kernel);
      });
    });
  });
}

}  // namespace jax_ops::dense::sm90_specialized
