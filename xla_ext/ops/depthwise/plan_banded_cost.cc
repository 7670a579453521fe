// Compares two estimates of the microseconds on an H100. docs/architecture.md says how the
// constants were found.
#include "ops/depthwise/banded_plan.h"

namespace jax_ops::depthwise {
namespace {

// With fewer, memory sets the other kernels' time, and they move it better.
constexpr int64_t kFewestTaps = 10;
constexpr int64_t kWidestWalk = 33;

double banded_microseconds(const BandedPlan& plan, bool backward) {
  const int steps = kBandSteps[plan.shape];
  const double tiles =
      ceil_div(plan.grid.blocks, kNominalMultiprocessors) * ceil_div(plan.items, plan.parts);
  const double tile =
      (backward ? 1.4 + 0.3 * steps : 1 + 0.12 * steps) + 0.09 * steps * (plan.terms - 1);
  return (backward ? 4 + 0.5 * steps : 3 + 0.3 * steps) + tiles * tile;
}

double other_microseconds(const Convolution& conv, bool backward) {
  const double millions = 1e-6 * conv.groups * conv.batch * conv.channels * conv.out_length;
  if (backward) return 6 + millions * (0.84 + 0.118 * conv.width);
  const bool walks = conv.channels_last && conv.width <= kWidestWalk;
  return 2.5 + millions * (walks ? 1 + 0.036 * conv.width : 0.76 + 0.055 * conv.width);
}

}  // namespace

bool is_worthwhile(const Convolution& conv, const Request& request, const BandedPlan& plan) {
  return conv.width >= kFewestTaps &&
         banded_microseconds(plan, request.backward) < other_microseconds(conv, request.backward);
}

}  // namespace jax_ops::depthwise
