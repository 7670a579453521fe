#include "device/launch.cuh"
#include "ops/conv/depthwise/step/any_width.cuh"
#include "ops/conv/depthwise/step/few_taps.cuh"

namespace jax_ops::depthwise::step {
namespace {

void launch_few_taps(device::Stream stream, const Convolution& conv, const Arrays& arrays,
                     void* next_state) {
  const int64_t tiles = ceil_div(conv.channels, kWarp * kSpan),
                row_tiles = ceil_div(conv.batch, kBlockThreads / kWarp);
  const int bytes = conv.channels_last ? 0 : kBlockThreads * kSpan * conv.pad * conv.element_bytes;
  visit_narrow_float(conv.type, [&]<typename T>(T) {
    visit_index<kFewTaps - 1>(conv.width - 2, [&]<typename Index>(Index) {
      device::launch(
          stream, {conv.instances * row_tiles * tiles, kBlockThreads, bytes},
          FewTapsKernel<T, Index::value + 2>{conv, SmallDivider(tiles), SmallDivider(row_tiles),
                                             static_cast<T*>(next_state), arrays});
    });
  });
}

}  // namespace

void Family::launch(device::Stream stream, const Plan& plan, const Arguments& arguments) {
  const auto& [conv, pass, arrays, next_state, workspace] = arguments;
  if (plan.has_few_taps) return launch_few_taps(stream, conv, arrays, next_state);
  const int64_t tiles = ceil_div(conv.channels, kBlockThreads),
                row_tiles = ceil_div(conv.batch, kRows);
  const int64_t bytes = kRows * kBlockThreads * conv.pad * conv.element_bytes;
  const bool staged = !conv.channels_last && bytes <= 32 << 10 &&
                      conv.channels * conv.element_bytes % kVectorBytes == 0;
  visit_float(conv.type, [&]<typename T>(T) {
    device::launch(stream,
                   {conv.instances * row_tiles * tiles, kBlockThreads, staged ? int(bytes) : 0},
                   AnyWidthKernel<T>{conv, SmallDivider(tiles), SmallDivider(row_tiles),
                                     SmallDivider(conv.dilation), staged,
                                     static_cast<T*>(next_state), arrays});
  });
}

}  // namespace jax_ops::depthwise::step
