// Any shape and type without tensor cores: float64, unrounded float32, and what no tile fits. It
// takes every fusion, so that an exported program runs on any GPU.
#pragma once

#include "ops/conv/dense/problem.h"

namespace jax_ops::dense::general {

struct Plan {
  Pass pass;
  int64_t splits;  // of a wgrad
};

Plan plan_wgrad(const Wgrad&, int64_t max_splits);

struct Family {
  static constexpr std::string_view kName = "general";
  static constexpr Arch kArch = Arch::kPortable;
  static constexpr bool kFuses = true;
  using Plan = general::Plan;
  using Rates = NoRates;
  static void candidates(const Problem&, Emit<Plan>);
  static Traits traits(const Plan&);
  static Work work(const Problem&, const Plan&, const Rates&);
  static void launch(device::Stream, const Plan&, const Arguments&);
};

}  // namespace jax_ops::dense::general
