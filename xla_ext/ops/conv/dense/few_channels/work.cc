#include "ops/conv/dense/few_channels/plan.h"
#include "ops/conv/rates.h"

namespace jax_ops::dense::few_channels {
namespace {

Work work_of(Gpu gpu, const BasePlan& plan, const Rates& rates, const Rates::Kernel& k,
             int thin_passes, double additions) {
  const double warps =
      ceil_div(plan.grid.blocks, gpu.multiprocessors) * (plan.grid.threads / kWarp);
  const double item = k.item + k.warp * warps + k.term * plan.terms + k.addition * additions;
  const double bytes = 1.0 * plan.instances.divisor() * plan.batch *
                       (plan.wide.batch_stride + thin_passes * plan.thin.batch_stride) *
                       (plan.type == Type::kF32 ? 4 : 2);
  // Squares that overlap take no longer than their stores.
  const double items = ceil_div(plan.items, plan.splits) * plan.square_step / double{kSquare};
  return {k.launch + k.start * warps, {items * item, rates.byte * bytes}};
}

}  // namespace

Work SpreadFamily::work(const Problem& problem, const Plan& plan, const Rates& k) {
  Rates::Kernel own = k.spread;
  own.warp += k.epilogue.of(problem.fprop);
  return work_of(problem.gpu, plan, k, own, 1, 0);
}

Work GatherFamily::work(const Problem& problem, const Plan& plan, const Rates& k) {
  const bool has_result = problem.pass != Pass::kWgrad, has_sums = problem.pass >= Pass::kWgrad;
  const double additions =
      ceil_div(plan.results, plan.grid.threads) * (3 + ceil_div(plan.phase_lines, 4));
  Work work = work_of(problem.gpu, plan, k,
                      !has_sums    ? k.thin_side
                      : has_result ? k.backward
                                   : k.wgrad,
                      has_result + has_sums, additions);
  work.serial += k.partial_sum * plan.splits * (plan.sums.of[0].count + plan.sums.of[1].count);
  return work;
}

}  // namespace jax_ops::dense::few_channels
