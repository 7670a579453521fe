#include "ops/conv/dense/common/launch.cuh"
#include "ops/conv/dense/sm90_resident_16bit/kernel.cuh"

namespace jax_ops::dense::sm90_resident_16bit {
namespace {

// With a plane for each block's channels.
device::TensorMap map_of(const Spans& spans, const void* data, int group_tiles) {
  Signal signal = spans.signal;
  signal.data = const_cast<void*>(data);
  return dense::map_of(signal, 2, spans.channels, group_tiles, spans.size / signal.batch_stride,
                       {2 * spans.line_pitch, spans.box_lines, spans.swizzled});
}

template <typename T, bool kFused>
void launch_as(device::Stream stream, const Plan& plan) {
  Kernel<T, kFused> kernel{plan};
  const int group_tiles = plan.group_tiles.divisor();
  const Spans& result = plan.fprop.result;
  for (int i = 0; i < 2; ++i) {
    const Spans& input = plan.inputs[i];
    if (input.boxes) kernel.input_maps[i] = map_of(input, input.signal.data, group_tiles);
    if (result.boxes && i < plan.fprop.results)
      kernel.result_maps[i] =
          map_of(result, i ? plan.fprop.preactivation : result.signal.data, group_tiles);
    if (const void* source = i ? plan.sources.factors : plan.sources.residual)
      kernel.source_maps[i] = map_of(result, source, group_tiles);
  }
  if (plan.pullback)
    kernel.preactivation_map = map_of(plan.inputs[0], plan.pullback.preactivation, group_tiles);
  device::launch(stream, plan.grid, kernel);
}

void use_array(Spans& spans, const Windows& w, const Signal& signal) {
  spans.signal = signal;
  spans.size = (signal.instance_stride ? w.instances : 1) * w.batch * signal.batch_stride;
}

}  // namespace

void Family::launch(device::Stream stream, const Plan& chosen, const Arguments& arguments) {
  const auto& [p, c, workspace, pullback] = arguments;
  const bool forward = chosen.pass == Pass::kFprop;
  Plan plan = chosen;
  use_array(plan.inputs[0], p, forward ? p.x : p.y);
  use_array(plan.fprop.result, p, forward ? p.y : p.x);
  if (plan.has_wgrad) use_array(plan.inputs[1], c, c.x);
  if (!c.sums.of[1].data) plan.wgrad.summed_strips = 0;
  plan.fprop.weight = p.weight, plan.fprop.epilogue = p.epilogue;
  plan.fprop.preactivation = p.preactivation;
  plan.prologue = plan.has_wgrad ? c.prologue : p.prologue, plan.sources = p.sources,
  plan.pullback = pullback;
  arguments.split_k(stream, plan.splits, [&](const reduce::SumPair& sums) {
    plan.wgrad.sums = sums;
    visit_flag(plan.is_fused(), [&]<typename Fused>(Fused) {
      plan.type == Type::kF16 ? launch_as<f16, Fused::value>(stream, plan)
                              : launch_as<bf16, Fused::value>(stream, plan);
    });
  });
}

}  // namespace jax_ops::dense::sm90_resident_16bit
