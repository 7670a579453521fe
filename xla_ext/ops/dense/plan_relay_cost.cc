// Estimates the clock cycles of a relay plan on an H100. docs/architecture.md says how the
// constants were found.
#include <cmath>

#include "ops/dense/relay_plan.h"

namespace jax_ops::dense {
namespace {

constexpr double kRelayLaunch = 6800, kRelayEnd = 6500, kRelayElement = 2.0e-3;

// What the teams spend on a tile.
double working(const RelayPlan& plan) {
  const Product& p = plan.product;
  const double units = plan.chunks * p.taps, steps = units * plan.height / kRelayStep;
  const double correlation = plan.correlates ? 700 + units * (225 + 1.4 * plan.columns) : 0;
  const double stage = 196 + plan.stage_bytes * (p.x.channels_last() ? 0.0035 : 0.006);
  return steps * (17 + 0.4 * plan.columns) + correlation + plan.stages * stage +
         (plan.whole_vectors ? 6 : 8) * least<int64_t>(plan.columns, p.outs);
}

}  // namespace

double cycles_of(const RelayPlan& plan) {
  const Product& p = plan.product;
  const double waves = ceil_div(plan.grid.blocks, kNominalMultiprocessors),
               tiles = waves * ceil_div(plan.items, plan.parts), both = plan.correlates;
  const double weights = plan.chunks * p.taps * plan.height * plan.columns;
  const double elements =
      1.0 * p.groups * p.sets * p.batch * (p.x.length * p.channels + (1 + both) * p.count * p.outs);
  const double waiting = plan.stages * (490 + 0.052 * plan.stage_bytes) / plan.depth.divisor();
  // Whichever of these three is the busiest sets the pace.
  const double busiest =
      std::cbrt(std::pow(tiles * working(plan), 3) + std::pow(tiles * waiting, 3) +
                std::pow(kRelayElement * elements, 3));
  return kRelayLaunch + both * kRelayEnd + waves * (0.14 + 0.37 * both) * weights + busiest;
}

}  // namespace jax_ops::dense
