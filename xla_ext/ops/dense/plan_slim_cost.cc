// Estimates the clock cycles of a slim plan on an H100. docs/architecture.md says how the constants
// were found.
#include <array>
#include <cmath>

#include "ops/dense/slim_plan.h"

namespace jax_ops::dense {
namespace {

constexpr double kLaunch = 8400, kGradientsEnd = 7500, kWeight = 0.18;

// The instructions of a tile's roles, which share the schedulers.
double issuing(const SlimPlan& plan) {
  const SlimProduct& p = plan.product;
  const auto lines = [](const Spans& spans) {
    return spans.boxes ? 0 : spans.runs.count * spans.lines.divisor();
  };
  const double put = p.has_matrices ? 0 : 4.1 * p.columns;
  double cycles = 430 + ceil_div(p.jobs, p.teams) * (160 + plan.sets * (115 + put));
  if (plan.own.row_step)
    cycles += 45 * ceil_div(plan.correlation.jobs, kSlimCorrelationTeams) * p.row_tiles.divisor();
  for (const SlimInput& input : plan.inputs) {
    const int pair = input.reading == Reading::kMatrices ? 0 : input.boxes ? 44 : 89;
    cycles += ceil_div(input.tasks, kSlimTurners) * (57 + input.pairs * pair) + 11.3 * lines(input);
  }
  const int ends = p.result.aligned ? 0 : ceil_div(lines(p.result), kWarp);
  return cycles + 11.3 * lines(p.result) + 165 * ends;
}

double shared_memory(const SlimPlan& plan) {
  const SlimProduct& p = plan.product;
  const SlimCorrelation& c = plan.correlation;
  const auto step = [](int columns) { return 23 + 0.1 * columns; };
  double cycles = p.row_tiles.divisor() * plan.sets * p.taps * p.steps_of_tap * step(p.columns) +
                  c.jobs * plan.windows / kSlimStep * step(c.columns);
  for (const SlimInput& input : plan.inputs) cycles += 0.114 * input.places * input.strips;
  return cycles + (p.has_matrices ? 0 : 3.1 * p.jobs * plan.sets * p.columns);
}

}  // namespace

double cycles_of(const SlimPlan& plan) {
  const SlimProduct& p = plan.product;
  const double waves = ceil_div(plan.grid.blocks, kNominalMultiprocessors),
               tiles = waves * ceil_div(plan.items, plan.parts);
  double elements = 0, staged = 0, box_lines = 0;
  for (const Spans* spans : std::array<const Spans*, 3>{plan.inputs, plan.inputs + 1, &p.result}) {
    const Runs& runs = spans->runs;
    elements += 1.0 * plan.groups.divisor() * plan.batch * spans->signal.batch_stride;
    staged += runs.count *
              (spans->boxes ? spans->boxes * spans->box_pitch : runs.length * spans->channels);
    box_lines += runs.count * spans->boxes * spans->box_lines;
  }
  const double memory = (3.4e-4 * elements / tiles + 0.047 * staged) * (plan.depth == 2 ? 1.02 : 1);
  // Whichever of these three is the busiest sets the pace.
  const double busiest = std::pow(
      std::pow(memory, 4) + std::pow(shared_memory(plan), 4) + std::pow(1.65 * box_lines, 4), 0.25);
  const double weights = plan.sets * p.taps * p.steps_of_tap * kSlimStep * p.columns;
  return kLaunch + plan.correlates * kGradientsEnd + waves * kWeight * weights +
         tiles * (issuing(plan) + busiest);
}

}  // namespace jax_ops::dense
