// Estimates the clock cycles of a slim plan on an H100. docs/architecture.md says how the constants
// were found.
#include <array>
#include <cmath>

#include "ops/dense/slim_plan.h"

namespace jax_ops::dense {
namespace {

constexpr double kLaunch = 9200, kGradientsEnd = 7800, kWeight = 0.16;

int lines_of(const Spans& spans) { return spans.boxes ? 0 : line_count(spans); }

int readings_of(const SlimCorrelation& c) { return c.shares ? kSlimCorrelationTeams : c.jobs; }

// The instructions of a tile's roles, which share the schedulers. `used` is the share of its row
// tiles that are not left out.
double issuing(const SlimPlan& plan, double used) {
  const SlimProduct& p = plan.product;
  double work = 171 * ceil_div(p.jobs, p.teams) + 172.0 * p.jobs * plan.sets / p.teams;
  if (plan.own.row_step)
    work +=
        25 * ceil_div(readings_of(plan.correlation), kSlimCorrelationTeams) * p.row_tiles.divisor();
  int lines = lines_of(p.result);
  for (const SlimInput& input : plan.inputs) {
    const double pair = input.reading == Reading::kMatrices ? 0 : input.boxes ? 8.2 : 3;
    work += pair * input.live_chunks * input.pairs.divisor(), lines += lines_of(input);
  }
  return 400 + used * work + 4 * lines;
}

double shared_memory(const SlimPlan& plan, double used) {
  const SlimProduct& p = plan.product;
  const SlimCorrelation& c = plan.correlation;
  constexpr double kRows = 14.3, kColumn = 0.23;
  double cycles = used * p.row_tiles.divisor() *
                  (plan.sets * p.taps * p.steps_of_tap * (kRows + kColumn * p.columns) +
                   kTileRows / kSlimStep * (readings_of(c) * kRows + c.jobs * kColumn * c.columns));
  for (const SlimInput& input : plan.inputs) cycles += 0.23 * input.places * input.strips;
  return cycles + (p.has_matrices ? 0 : 5.6 * p.jobs * plan.sets * p.columns);
}

// A warp starts its copies one by one.
double copying(const SlimPlan& plan) {
  const auto each = [](const Spans& spans) {
    return 1.0 * lines_of(spans) / spans.copiers.count.divisor();
  };
  return most(54 * most(each(plan.inputs[0]), each(plan.inputs[1])),
              96 * each(plan.product.result));
}

}  // namespace

double cycles_of(const SlimPlan& plan) {
  const SlimProduct& p = plan.product;
  const double waves = ceil_div(plan.grid.blocks, kNominalMultiprocessors),
               tiles = waves * ceil_div(plan.items, plan.parts);
  const double used = least(1.0, 1.0 * round_up(int64_t{plan.covered}, kTileRows) /
                                     (1.0 * plan.window_tiles.divisor() * plan.windows));
  double elements = 0, staged = 0, box_lines = 0;
  for (const Spans* spans : std::array<const Spans*, 3>{plan.inputs, plan.inputs + 1, &p.result}) {
    const Runs& runs = spans->runs;
    elements += 1.0 * plan.groups.divisor() * plan.batch * spans->signal.batch_stride;
    staged += runs.count *
              (spans->boxes ? spans->boxes * spans->box_pitch : runs.length * spans->channels);
    box_lines += runs.count * spans->boxes * spans->box_lines;
  }
  const double memory = (1.7e-4 * elements / tiles + 0.054 * staged) * (plan.depth == 2 ? 1.03 : 1);
  // Whichever of these is the busiest sets the pace.
  double powers = 0;
  for (const double busy : {memory, shared_memory(plan, used), 1.4 * box_lines, copying(plan)})
    powers += std::pow(busy, 4);
  const double weights = plan.sets * p.taps * p.steps_of_tap * kSlimStep * p.columns;
  return kLaunch + plan.correlates * kGradientsEnd + waves * kWeight * weights +
         tiles * (issuing(plan, used) + std::pow(powers, 0.25));
}

}  // namespace jax_ops::dense
