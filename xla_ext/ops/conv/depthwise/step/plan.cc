#include "ops/conv/depthwise/step/plan.h"

#include "ops/conv/rates.h"

namespace jax_ops::depthwise::step {

void Family::candidates(const Problem& conv, Emit<Plan> emit) {
  const bool has_few_taps = !conv.is_fused() && conv.type != Type::kF64 && conv.dilation == 1 &&
                            2 <= conv.width && conv.width <= kFewTaps && conv.channels % kSpan == 0;
  // A lone position is a step of rows that have no slot for a state.
  const bool is_lone = conv.pass == Pass::kFprop && conv.length == 1 && is_causal(conv) &&
                       !conv.has_state && !conv.has_taps && conv.channels <= kMaxInt / kFewTaps;
  if (conv.pass == Pass::kStep || (is_lone && has_few_taps)) emit({has_few_taps});
}

Traits Family::traits(const Plan& plan) { return {plan.has_few_taps ? "few_taps" : "any_width"}; }

Work Family::work(const Problem& conv, const Plan&, const Rates& k) {
  if (conv.pass == Pass::kStep) return kLastResort;
  return {k.launch + k.element * conv.instances * conv.batch * conv.channels};
}

}  // namespace jax_ops::depthwise::step
