#include "device/launch.cuh"
#include "ops/conv/depthwise/step/any_width.cuh"
#include "ops/conv/depthwise/step/few_taps.cuh"

namespace jax_ops::depthwise::step {
namespace {

void launch_few_taps(device::Stream stream, const Convolution& conv, const Arrays& arrays,
                     const States& states) {
  const int64_t tiles = ceil_div(conv.channels, kWarp * kSpan),
                row_tiles = ceil_div(conv.batch, kBlockThreads / kWarp);
  const int bytes = conv.channels_last ? 0 : kBlockThreads * kSpan * conv.pad * conv.element_bytes;
  const bool is_indirect = states.indices.data || states.segment_ids.data || !states.slots;
  visit_narrow_float(conv.type, [&]<typename T>(T) {
    visit_index<kFewTaps - 1>(conv.width - 2, [&]<typename Index>(Index) {
      visit_flag(is_indirect, [&]<typename Indirect>(Indirect) {
        using Kernel = FewTapsKernel<T, Index::value + 2, Indirect::value>;
        device::launch(stream, {conv.instances * row_tiles * tiles, kBlockThreads, bytes},
                       Kernel{conv, SmallDivider(tiles), SmallDivider(row_tiles), states, arrays});
      });
    });
  });
}

}  // namespace

void Family::launch(device::Stream stream, const Plan& plan, const Arguments& arguments) {
  const auto& [conv, pass, arrays, states, workspace, is_fused] = arguments;
  if (plan.has_few_taps) return launch_few_taps(stream, conv, arrays, states);
  const int64_t tiles = ceil_div(conv.channels, kBlockThreads),
                row_tiles = ceil_div(conv.batch, kRows);
  const int64_t bytes = kRows * kBlockThreads * conv.pad * conv.element_bytes;
  const bool staged = !conv.channels_last && bytes <= 32 << 10 &&
                      conv.channels * conv.element_bytes % kVectorBytes == 0;
  visit_float(conv.type, [&]<typename T>(T) {
    visit_flag(is_fused, [&]<typename Fused>(Fused) {
      using Kernel = AnyWidthKernel<T, (Fused::value && sizeof(T) < 8)>;
      device::launch(stream,
                     {conv.instances * row_tiles * tiles, kBlockThreads, staged ? int(bytes) : 0},
                     Kernel{conv, SmallDivider(tiles), SmallDivider(row_tiles),
                            SmallDivider(conv.dilation), staged, states, arrays});
    });
  });
}

}  // namespace jax_ops::depthwise::step
