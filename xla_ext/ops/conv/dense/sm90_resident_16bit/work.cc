#include "ops/conv/dense/sm90_resident_16bit/plan.h"
#include "ops/conv/rates.h"

namespace jax_ops::dense::sm90_resident_16bit {
namespace {

int lines_of(const Spans& spans) { return spans.boxes ? 0 : line_count(spans); }

int readings_of(const WgradPlan& c) { return c.shares ? kWgradConsumers : c.jobs; }

// The instructions of a tile's roles, which share the schedulers. `used` is the share of its row
// tiles that are not left out.
double issuing(const Rates& k, const Plan& plan, double used, double epilogue) {
  const FpropPlan& p = plan.fprop;
  double work =
      k.job * ceil_div(p.jobs, p.warpgroups) + k.group_job * p.jobs * plan.groups / p.warpgroups;
  if (plan.own.row_step)
    work += k.mask * ceil_div(readings_of(plan.wgrad), kWgradConsumers) * p.row_tiles.divisor();
  int lines = lines_of(p.result);
  for (const Input& input : plan.inputs) {
    const double pair = input.reading == Reading::kMatrices ? 0
                        : input.boxes                       ? k.boxed_pair
                                                            : k.pair;
    work += pair * input.live_chunks * input.pairs.divisor(), lines += lines_of(input);
  }
  const auto slots = [](const Input& input) { return input.places * input.strips; };
  work += k.prologue_exponential * plan.prologue.takes_exponential() *
          slots(plan.inputs[plan.has_wgrad]);
  work += (k.pullback_slot * bool(plan.pullback) +
           k.pullback_exponential * plan.pullback.activation.takes_exponential()) *
          slots(plan.inputs[0]);
  work +=
      ((k.source_column + k.source_conflict * !p.result.unit) * plan.sources.count() + epilogue) *
      ceil_div(p.jobs, p.warpgroups) * plan.groups * p.columns;
  return k.tile + used * work + k.line * lines;
}

double shared_memory(const Rates& k, const Plan& plan, double used) {
  const FpropPlan& p = plan.fprop;
  const WgradPlan& c = plan.wgrad;
  double cycles =
      used * p.row_tiles.divisor() *
      (plan.groups * p.taps * p.steps_of_tap * (k.rows + k.column * p.columns) +
       kTileRows / kStepChannels * (readings_of(c) * k.rows + c.jobs * k.column * c.columns));
  for (const Input& input : plan.inputs) cycles += k.slot * input.places * input.strips;
  return cycles + (p.has_matrices ? 0 : k.scattered_column * p.jobs * plan.groups * p.columns);
}

// A warp starts its copies one by one.
double copying(const Rates& k, const Plan& plan) {
  const auto each = [](const Spans& spans) {
    return 1.0 * lines_of(spans) / spans.copiers.count.divisor();
  };
  return most(k.fetched_line * most(each(plan.inputs[0]), each(plan.inputs[1])),
              k.stored_line * each(plan.fprop.result));
}

}  // namespace

Work Family::work(const Problem& problem, const Plan& plan, const Rates& k) {
  const FpropPlan& p = plan.fprop;
  const double waves = ceil_div(plan.grid.blocks, problem.gpu.multiprocessors),
               tiles = waves * ceil_div(plan.items, plan.splits);
  const double used = least(1.0, 1.0 * round_up(int64_t{plan.covered}, kTileRows) /
                                     (1.0 * plan.window_tiles.divisor() * plan.windows));
  double elements = 0, staged = 0, box_lines = 0;
  for (const Spans* spans : std::array<const Spans*, 3>{plan.inputs, plan.inputs + 1, &p.result}) {
    const Runs& runs = spans->runs;
    elements += 1.0 * plan.instances.divisor() * plan.batch * spans->signal.batch_stride;
    staged += runs.count *
              (spans->boxes ? spans->boxes * spans->box_pitch : runs.length * spans->channels);
    box_lines += runs.count * spans->boxes * spans->box_lines;
  }
  const double sources =
      1.0 * plan.instances.divisor() * plan.batch *
      ((plan.sources.count() + bool(problem.fprop.preactivation)) * p.result.signal.batch_stride +
       bool(plan.pullback) * plan.inputs[0].signal.batch_stride);
  const double memory =
      ((k.element * elements + k.source_element * sources) / tiles + k.staged_element * staged) *
      (plan.depth == 2 ? k.shallow : 1);
  const double weights = plan.groups * p.taps * p.steps_of_tap * kStepChannels * p.columns;
  return {k.launch + k.source_launch * plan.is_fused() + plan.has_wgrad * k.wgrad +
              waves * k.weight * weights +
              tiles * issuing(k, plan, used, k.epilogue.of(problem.fprop)),
          {tiles * memory, tiles * shared_memory(k, plan, used), tiles * k.box_line * box_lines,
           tiles * copying(k, plan)},
          4};
}

}  // namespace jax_ops::dense::sm90_resident_16bit
