// Narrow 16-bit fprops with channels first.
#pragma once

#include "ops/conv/dense/multistage/plan.h"

namespace jax_ops::dense::resident {

// A 16-bit product with channels first whose weights stay in shared memory. An item is one tile of
// windows. Shared memory holds the weights, x as it arrives, x transposed, the mbarriers and the
// biases.
struct Plan : multistage::FpropPlan {};

inline constexpr int kResidentColumns[] = {16, 32, 64}, kResidentTiles = 2;

struct Rates;

struct Family {
  static constexpr std::string_view kName = "resident";
  static constexpr Arch kArch = Arch::kSm90aToo;
  using Plan = resident::Plan;
  using Rates = resident::Rates;
  static void candidates(const Problem&, Gpu, Emit<Plan>);
  static Traits traits(const Plan&);
  static Work work(const Problem&, const Plan&, const Rates&);
  static void launch(device::Stream, const Plan&, const Arguments&);
};

}  // namespace jax_ops::dense::resident
