#include "ops/conv/dense/general/plan.h"

namespace jax_ops::dense::general {

Plan plan_wgrad(const Wgrad& c, int64_t max_splits) {
  constexpr int64_t kBusyWarps = 16384, kWindowsOfWarp = 1024;
  const int64_t sums = c.instances * c.groups * c.outs * (c.channels * c.taps + 1);
  return {Pass::kWgrad,
          clamped(least(kBusyWarps / sums, c.batch * c.count / kWindowsOfWarp), 1, max_splits)};
}

void Family::candidates(const Problem& problem, Emit<Plan> emit) {
  if (problem.pass == Pass::kFprop && !problem.fprop.short_phases) emit({Pass::kFprop});
  if (problem.pass == Pass::kWgrad) emit(plan_wgrad(problem.wgrad, problem.max_splits()));
}

Traits Family::traits(const Plan&) { return {}; }

// An fprop without taps only fills its result, at a memset's speed.
Work Family::work(const Problem& problem, const Plan&, const Rates&) {
  constexpr double kLaunch = 2000, kBytesOfCycle = 1500;
  const Fprop& p = problem.fprop;
  if (p.taps || p.sources) return kLastResort;
  return {kLaunch + p.instances * p.batch * p.y.batch_stride * p.element_bytes / kBytesOfCycle};
}

}  // namespace jax_ops::dense::general
