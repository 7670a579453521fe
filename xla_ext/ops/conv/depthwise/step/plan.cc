#include "ops/conv/depthwise/step/plan.h"

namespace jax_ops::depthwise::step {

void Family::candidates(const Problem& conv, Emit<Plan> emit) {
  if (conv.pass != Pass::kStep) return;
  emit({!conv.is_fused() && conv.type != Type::kF64 && conv.dilation == 1 && 2 <= conv.width &&
        conv.width <= kFewTaps && conv.channels % kSpan == 0});
}

Traits Family::traits(const Plan& plan) { return {plan.has_few_taps ? "few_taps" : "any_width"}; }
Work Family::work(const Problem&, const Plan&, const Rates&) { return kLastResort; }

}  // namespace jax_ops::depthwise::step
