// One position of a causal convolution, with the state that follows it, if any.
#pragma once

#include "ops/conv/depthwise/problem.h"

namespace jax_ops::depthwise::step {

inline constexpr int kBlockThreads = 128, kRows = 8, kFewTaps = 4;

struct Plan {
  bool has_few_taps;  // adjacent ones, over channels that are whole vectors
};

struct Rates;

struct Family {
  static constexpr std::string_view kName = "step";
  static constexpr Arch kArch = Arch::kPortable;
  static constexpr bool kFuses = true;
  using Plan = step::Plan;
  using Rates = step::Rates;
  static void candidates(const Problem&, Emit<Plan>);
  static Traits traits(const Plan&);
  static Work work(const Problem&, const Plan&, const Rates&);
  static void launch(device::Stream, const Plan&, const Arguments&);
};

}  // namespace jax_ops::depthwise::step
