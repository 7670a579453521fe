// Channels first, with rows so short that a thread takes whole ones.
#pragma once

#include "ops/conv/depthwise/common/plan.h"

namespace jax_ops::depthwise::short_rows {

inline constexpr int kBlockThreads = 128;
inline constexpr int kShortReach = 4;  // how far taps may lie from their output

// A span gives each thread a row: it is some channels of one batch row, or all of several. A tile
// is 2^span_bits spans, and a block takes every `parts`th tile of its channels.
struct Plan : BlockPlan {
  int rows;  // of the batch, in a span
  int span_bits;
  int room;  // elements of shared memory for a span
  Places places;
  SmallDivider channels;
};

struct Rates;

struct Family {
  static constexpr std::string_view kName = "short_rows";
  static constexpr Arch kArch = Arch::kPortable;
  using Plan = short_rows::Plan;
  using Rates = short_rows::Rates;
  static void candidates(const Problem&, Emit<Plan>);
  static Traits traits(const Plan&);
  static Work work(const Problem&, const Plan&, const Rates&);
  static void launch(device::Stream, const Plan&, const Arguments&);
};

}  // namespace jax_ops::depthwise::short_rows
