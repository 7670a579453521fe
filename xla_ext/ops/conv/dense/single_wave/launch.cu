#include "device/launch.cuh"
#include "ops/conv/dense/single_wave/kernel.cuh"

namespace jax_ops::dense::single_wave {

void Family::launch(device::Stream stream, const Plan& plan, const Arguments& arguments) {
  const Fprop& p = arguments.fprop;
  const Wgrad& c = arguments.wgrad;
  Task fprop = plan.tasks.front(), wgrad = plan.tasks.back();
  fprop.rows.data = const_cast<void*>(p.weight.data), fprop.columns.data = p.x.data,
  fprop.results.data = p.y.data;
  if (plan.pass == Pass::kBackward) std::swap(fprop.columns.data, fprop.results.data);
  fprop.epilogue = p.epilogue, fprop.preactivation = p.preactivation;
  wgrad.rows.data = c.x.data, wgrad.columns.data = c.dy.data;
  wgrad.results.data = c.sums.of[0].data, wgrad.column_sums = c.sums.of[1];
  visit_index<kWidths>(plan.shape, [&]<typename Index>(Index) {
    if (plan.pass == Pass::kBackward)
      return device::launch(stream, plan.grid, Kernel<Index::value, 2>{fprop, wgrad});
    device::launch(stream, plan.grid,
                   Kernel<Index::value, 1>{plan.pass == Pass::kFprop ? fprop : wgrad});
  });
}

}  // namespace jax_ops::dense::single_wave
