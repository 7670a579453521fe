#include "base/shape.h"
#include "device/launch.cuh"
#include "ops/conv/dense/general/kernels.cuh"

namespace jax_ops::dense::general {
namespace {

void launch_fprop(device::Stream stream, const Fprop& p, const Pullback& pullback) {
  if (p.taps == 0 && !p.epilogue.bias.data && p.epilogue.is_bare() && !p.sources)
    return device::fill_zero(stream, p.y.data,
                             p.instances * p.batch * p.y.batch_stride * p.element_bytes);
  const int64_t tiles = ceil_div(p.outs, kOuts);
  const int64_t threads =
      checked_product(p.instances * p.batch * p.groups * tiles, p.count * p.phases);
  visit_float(p.type, [&]<typename T>(T) {
    device::launch(stream, {ceil_div(threads, kBlockThreads), kBlockThreads},
                   FpropKernel<T>{p, pullback, Divider(p.phases), Divider(p.count), Divider(tiles),
                                  Divider(p.groups), Divider(p.batch)});
  });
}

void launch_wgrad(device::Stream stream, const Wgrad& c, const Pullback& pullback, int64_t splits) {
  const int64_t terms = c.channels * c.taps + 1,
                warps = splits * c.instances * c.groups * c.outs * terms;
  visit_float(c.type, [&]<typename T>(T) {
    device::launch(
        stream, {ceil_div(warps * kWarp, kBlockThreads), kBlockThreads},
        WgradKernel<T>{c, pullback, splits, Divider(terms), Divider(c.taps), Divider(c.outs),
                       Divider(c.groups), Divider(c.instances), Divider(c.count)});
  });
}

}  // namespace

void Family::launch(device::Stream stream, const Plan& plan, const Arguments& arguments) {
  if (plan.pass == Pass::kFprop) return launch_fprop(stream, arguments.fprop, arguments.pullback);
  arguments.split_k(stream, plan.splits, [&](const reduce::SumPair& sums) {
    launch_wgrad(stream, {arguments.wgrad, arguments.wgrad.dy, sums}, arguments.pullback,
                 plan.splits);
  });
}

}  // namespace jax_ops::dense::general
