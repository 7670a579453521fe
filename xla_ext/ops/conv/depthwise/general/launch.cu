#include "device/launch.cuh"
#include "ops/conv/dense/general/plan.h"
#include "ops/conv/depthwise/general/backward.cuh"
#include "ops/conv/depthwise/general/fprop.cuh"
#include "ops/conv/depthwise/general/mirrored.cuh"

namespace jax_ops::depthwise::general {

namespace {

void launch_dense(device::Stream stream, int64_t max_parts, const Arguments& arguments) {
  using Dense = dense::general::Family;
  const auto& [conv, pass, arrays, states, workspace, is_fused] = arguments;
  dense::Fprop p = dense::fprop_of(conv, conv.channels);
  p.x.data = const_cast<void*>(arrays.x.data), p.x.instance_stride = arrays.x.instance_stride;
  p.y.data = const_cast<void*>(arrays.dy.data), p.y.instance_stride = arrays.dy.instance_stride;
  const dense::Wgrad c{p, p.y, arrays.sums};
  if (pass != Pass::kDgrad)
    Dense::launch(stream, dense::general::plan_wgrad(c, max_parts), {p, c, workspace});
  if (!arrays.dx) return;
  p.weight = arrays.weight, p.epilogue = arrays.x.data ? Epilogue{} : arrays.epilogue;
  p.x.data = arrays.dx, p.x.instance_stride = conv.batch * p.x.batch_stride;
  for (const dense::Fprop& phases : dense::dgrad_phases(p))
    Dense::launch(stream, {Pass::kFprop}, {phases});
}

}  // namespace

void Family::launch(device::Stream stream, const Plan& plan, const Arguments& arguments) {
  if (plan.kernel == Plan::kLongStride) return launch_dense(stream, plan.parts, arguments);
  const Convolution& conv = arguments.conv;
  const auto run = [&](const FusedArrays& arrays) {
    if (plan.kernel == Plan::kMirrored)
      return device::launch(stream, plan.grid, MirroredKernel<double>{conv, plan, arrays});
    visit_float(conv.type, [&]<typename T>(T) {
      visit_flag(arguments.is_fused, [&]<typename Fused>(Fused) {
        constexpr bool kFused = Fused::value && sizeof(T) < 8;
        if (arguments.pass == Pass::kFprop)
          return device::launch(stream, plan.grid, FpropKernel<T, kFused>{conv, plan, arrays});
        device::launch(stream, plan.grid, BackwardKernel<T, kFused>{conv, plan, arrays});
      });
    });
  };
  arguments.split_k(stream, plan.parts, run, true);
}

}  // namespace jax_ops::depthwise::general
