// Estimates the clock cycles of a relay plan on an H100. docs/architecture.md says how the
// constants were found.
#include <cmath>

#include "ops/dense/relay_plan.h"

namespace jax_ops::dense {

double cycles_of(const RelayPlan& plan) {
  const Product& p = plan.product;
  const double waves = ceil_div(plan.grid.blocks, kNominalMultiprocessors),
               tiles = waves * ceil_div(plan.items, plan.parts), both = plan.correlates;
  const double units = plan.chunks * p.taps,
               steps = units * (plan.height + both * kTileRows) / kRelayStep,
               weights = units * plan.height * plan.columns;
  const double elements =
      1.0 * p.groups * p.sets * p.batch * (p.x.length * p.channels + (1 + both) * p.count * p.outs);
  const double shared = steps * (1 + 0.5 * both) * (24 + 0.3 * plan.columns) +
                        plan.stages * (plan.stage_bytes / 64.0) + 6 * plan.columns;
  return 7000 + 3000 * both + waves * (0.15 + 0.3 * both) * weights +
         std::hypot(tiles * shared, 2.15e-3 * elements);
}

}  // namespace jax_ops::dense
