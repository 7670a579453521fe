// Both gradients of a convolution that fans one channel out, from one pass over dy.
#pragma once

#include "ops/conv/dense/common/plan.h"

namespace jax_ops::dense::one_channel_backward {

// An item is kTileRows windows, of which the first `halo` belong to the item before it. Each of its
// stages holds kTileRows outs of dy for each warpgroup, and then a line of x for each tap. Behind
// the stages lie the weights, with a line for each tap, and each warpgroup's sums for dx.
struct Plan : BlockPlan {
  CopyPlan dy;
  BoxPlan dy_boxes;
  int items, splits, rounds, halo;
  int weights_offset, spread_offset;
  SmallDivider instances, stride;
};

inline constexpr int kMaxTaps = 16, kMaxRounds = 2, kSpreadPitch = kTileRows + 4;

struct Rates;

struct Family {
  static constexpr std::string_view kName = "one_channel_backward";
  static constexpr Arch kArch = Arch::kSm90aToo;
  using Plan = one_channel_backward::Plan;
  using Rates = one_channel_backward::Rates;
  static void candidates(const Problem&, Emit<Plan>);
  static Traits traits(const Plan&);
  static Work work(const Problem&, const Plan&, const Rates&);
  static void launch(device::Stream, const Plan&, const Arguments&);
};

}  // namespace jax_ops::dense::one_channel_backward
