#include "ops/dense/launch.cuh"
#include "ops/dense/slim.cuh"

namespace jax_ops::dense {
namespace {

// With a plane for each block's channels.
device::BoxMap map_of(const Spans& spans, void* data, int set_tiles) {
  Signal signal = spans.signal;
  signal.data = data;
  return dense::map_of(signal, 2, spans.channels, set_tiles, spans.size / signal.batch_stride,
                       {2 * spans.line_pitch, spans.box_lines, spans.swizzled});
}

template <typename T>
void launch_slim(device::Stream stream, const SlimPlan& plan) {
  Slim<T> kernel{plan};
  const int set_tiles = plan.set_tiles.divisor();
  const Spans& result = plan.product.result;
  for (int i = 0; i < 2; ++i) {
    const Spans& input = plan.inputs[i];
    if (input.boxes) kernel.input_maps[i] = map_of(input, input.signal.data, set_tiles);
    if (result.boxes && i < plan.product.results)
      kernel.result_maps[i] =
          map_of(result, i ? plan.product.before : result.signal.data, set_tiles);
  }
  device::launch(stream, plan.grid, kernel);
}

}  // namespace

void launch(device::Stream stream, SlimPlan plan, const reduce::SumPair& staged) {
  plan.correlation.sums = staged;
  plan.type == Type::kF16 ? launch_slim<f16>(stream, plan) : launch_slim<bf16>(stream, plan);
}

}  // namespace jax_ops::dense
