// Estimates the clock cycles of a thin kernel's plan on an H100. docs/architecture.md says how the
// constants were found.
#include <cmath>

#include "ops/dense/thin_plan.h"

namespace jax_ops::dense {
namespace {

constexpr double kBytesOfCycle = 1750;

// The launch, and the start of each warp of a multiprocessor. Then, for each item: the item, each
// such warp, each term, and each round of a thread's additions to the thin side.
struct Costs {
  double launch, start, item, warp, term, addition;
};

constexpr Costs kSpread{2900, 165, 0, 73, 46, 0}, kThinSide{3700, 47, 25, 128, 5, 60},
    kGradients{7000, 63, 1450, 6, 1, 0}, kBoth{8300, 73, 56, 129, 29, 56};
constexpr double kCyclesOfPartialSum = 0.012;

double cycles_of(const ThinPlan& plan, const Costs& k, int thin_passes, double additions) {
  const double warps =
      ceil_div(plan.grid.blocks, kNominalMultiprocessors) * (plan.grid.threads / kWarp);
  const double item = k.item + k.warp * warps + k.term * plan.terms + k.addition * additions,
               work = ceil_div(plan.items, plan.parts) * item;
  const double bytes = 1.0 * plan.groups.divisor() * plan.batch *
                       (plan.wide.batch_stride + thin_passes * plan.thin.batch_stride) *
                       (plan.type == Type::kF32 ? 4 : 2);
  return k.launch + k.start * warps +
         std::cbrt(std::pow(work, 3) + std::pow(bytes / kBytesOfCycle, 3));
}

}  // namespace

double cycles_of(const SpreadPlan& plan) { return cycles_of(plan, kSpread, 1, 0); }

double cycles_of(const GatherPlan& plan) {
  const bool has_result = plan.half_floats > 0, has_sums = plan.sums.of[0].count > 0;
  const double additions =
      ceil_div(plan.results, plan.grid.threads) * (3 + ceil_div(plan.phase_lines, 4));
  const Costs& k = !has_sums ? kThinSide : has_result ? kBoth : kGradients;
  return cycles_of(plan, k, has_result + has_sums, additions) +
         kCyclesOfPartialSum * plan.parts * (plan.sums.of[0].count + plan.sums.of[1].count);
}

}  // namespace jax_ops::dense
