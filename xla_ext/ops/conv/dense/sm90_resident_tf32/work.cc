#include "ops/conv/dense/sm90_resident_tf32/plan.h"
#include "ops/conv/rates.h"

namespace jax_ops::dense::sm90_resident_tf32 {

Work Family::work(const Problem& problem, const Plan& plan, const Rates& k) {
  const Fprop& p = plan.fprop;
  const double waves = ceil_div(plan.grid.blocks, problem.gpu.multiprocessors),
               tiles = waves * ceil_div(plan.items, plan.splits), both = plan.has_wgrad;
  const double units = plan.chunks * p.taps, terms = units * plan.height;
  const auto activating = [&](const Activation& activation, double byte) {
    return bool(activation) * plan.stage_bytes *
           (byte + k.prologue_exponential * activation.takes_exponential());
  };
  const double stage = k.stage +
                       plan.stage_bytes * (p.x.channels_last() ? k.byte_last : k.byte_first) +
                       activating(p.prologue, k.prologue_byte);
  const double working =
      terms / kStepTerms * (k.step + k.column * plan.columns) +
      both * (k.wgrad_tile + units * (k.wgrad_unit + k.wgrad_column * plan.columns)) +
      plan.stages * stage +
      ((plan.whole_vectors ? k.vector_out : k.scalar_out) + k.source_out * p.sources.count() +
       k.epilogue.of(p)) *
          least<int64_t>(plan.columns, p.outs);
  const double waiting = plan.stages * (k.wait + k.waited_byte * plan.stage_bytes) / plan.depth;
  const double elements =
      1.0 * p.instances * p.groups * p.batch *
      (p.x.length * p.channels + (1 + both + bool(p.preactivation)) * p.count * p.outs);
  const double sources =
      1.0 * p.instances * p.groups * p.batch *
      (p.sources.count() * p.count * p.outs + bool(plan.pullback) * p.x.length * p.channels);
  const double pulling = plan.stages * activating(plan.pullback.activation, k.pullback_byte);
  return {
      k.launch + both * k.wgrad + waves * (k.weight + k.wgrad_weight * both) * terms * plan.columns,
      {tiles * working, tiles * waiting, tiles * pulling,
       k.element * elements + k.source_element * sources}};
}

}  // namespace jax_ops::dense::sm90_resident_tf32
