// Stands in for the ring, slim, relay, thin and banded kernels' estimates, so that a test can have
// any plan on a small layer.
#include <cmath>
#include <random>

#include "ops/dense/ring_sizing.h"
#include "ops/depthwise/banded_plan.h"
#include "scheduler.h"

#define cycles_of estimated_cycles
#include "ops/dense/plan_relay_cost.cc"
#include "ops/dense/plan_ring_cost.cc"
#include "ops/dense/plan_slim_cost.cc"
#include "ops/dense/plan_thin_cost.cc"
#undef cycles_of

#define is_worthwhile seems_worthwhile
#include "ops/depthwise/plan_banded_cost.cc"
#undef is_worthwhile

bool jax_ops::depthwise::is_worthwhile(const Convolution& conv, const Request& request,
                                       const BandedPlan& plan) {
  const int seed = emulator::steering.seed;
  return seed ? seed == emulator::Steering::kBanded : seems_worthwhile(conv, request, plan);
}

namespace jax_ops::dense {
namespace {

// Below 1, and as good as random.
double lot_of(std::initializer_list<int> traits, std::initializer_list<int> more = {}) {
  uint64_t hash = emulator::steering.seed;
  for (const auto& list : {traits, more}) {
    for (const int trait : list) hash = std::minstd_rand(hash * 31 + trait)() ^ hash >> 7;
  }
  return hash % 1000003 / 1e6;
}

template <typename Plan>
double steered(const Plan& plan, std::initializer_list<int> traits) {
  const emulator::Steering& wish = emulator::steering;
  if (wish.seed == 0) return estimated_cycles(plan);
  if (wish.seed < 0) return INFINITY;
  return 2 * (plan.shape != wish.shape) +
         lot_of({plan.shape, plan.teams, plan.grid.threads, plan.grid.cluster, plan.taps,
                 plan.x.strips.divisor(), plan.depth},
                traits);
}

template <typename Plan>
double steered(const Plan& plan) {
  const int seed = emulator::steering.seed;
  return seed == 0 ? estimated_cycles(plan) : seed == emulator::Steering::kThin ? 1 : INFINITY;
}

template <typename Plan>
double drawn(const Plan& plan, std::initializer_list<int> traits) {
  const int seed = emulator::steering.seed;
  if (seed >= emulator::Steering::kBanded) return seed ? INFINITY : estimated_cycles(plan);
  return lot_of(traits);
}

}  // namespace

double cycles_of(const SpreadPlan& plan) { return steered(plan); }
double cycles_of(const GatherPlan& plan) { return steered(plan); }

double cycles_of(const SlimPlan& plan) {
  return drawn(plan, {plan.windows, plan.depth, plan.sets, plan.own.period.divisor(), plan.rows,
                      plan.correlation.shares});
}

double cycles_of(const RelayPlan& plan) { return drawn(plan, {plan.columns, plan.stage_taps}); }

double cycles_of(const RingProductPlan& plan) {
  return steered(plan, {plan.resident, plan.packed_bytes});
}

double cycles_of(const RingCorrelationPlan& plan) {
  return steered(plan, {plan.stage_windows, plan.parts});
}

}  // namespace jax_ops::dense
