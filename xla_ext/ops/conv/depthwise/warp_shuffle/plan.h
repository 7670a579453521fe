// Channels first. The lanes of a warp hold adjacent pieces of one channel, and exchange their
// edges.
#pragma once

#include "ops/conv/depthwise/common/plan.h"

namespace jax_ops::depthwise::warp_shuffle {

inline constexpr int kBlockThreads = 256;

struct WindowShape {
  int left, right;  // how far taps may lie from their output
  int stride;
  // Rows may begin anywhere in a vector, and there may be a state or tap counts. Testing for these
  // at run time costs a third more instructions.
  bool irregular;

  constexpr int places() const { return left + right + 1; }
  // Those of kBlockThreads for which a multiprocessor has registers.
  constexpr int backward_blocks(int element_bytes, bool is_fused) const {
    return places() <= 9 && element_bytes == 2 && !is_fused ? 3 : places() <= 17 ? 2 : 1;
  }
};

// The first that fits is taken.
inline constexpr WindowShape kWindowShapes[] = {{4, 4, 1, false}, {8, 8, 1, false},
                                                {8, 8, 2, false}, {4, 4, 1, true},
                                                {8, 8, 1, true},  {16, 16, 1, true}};
// So many of them can be fused.
inline constexpr int kFusedShapes = 4;

// A channel's rows are laid end to end as slots of kSpan inputs, with `gap` slots of padding before
// each. A warp takes 32 slots in a pass, of which `halo` at each end only lend their values.
struct Plan : BlockPlan {
  int shape;
  int gap, halo, slots, passes, passes_per_block;
  int span;  // from the first tap's place to the last's
  Places places;
  SmallDivider slots_per_row;
};

struct Rates;

struct Family {
  static constexpr std::string_view kName = "warp_shuffle";
  static constexpr Arch kArch = Arch::kPortable;
  static constexpr bool kFuses = true;
  using Plan = warp_shuffle::Plan;
  using Rates = warp_shuffle::Rates;
  static void candidates(const Problem&, Emit<Plan>);
  static Traits traits(const Plan&);
  static Work work(const Problem&, const Plan&, const Rates&);
  static void launch(device::Stream, const Plan&, const Arguments&);
};

void launch_backward(device::Stream, const Plan&, const Arguments&);
void launch_fused(device::Stream, const Plan&, const Arguments&);

}  // namespace jax_ops::depthwise::warp_shuffle
