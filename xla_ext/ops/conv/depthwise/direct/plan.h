// Channels first, in rows of whole vectors. A block has one channel, and a thread loads its own
// window, mostly from the caches: a causal one, or one whose taps are spaced
// by whole vectors.
#pragma once

#include "ops/conv/depthwise/common/plan.h"

namespace jax_ops::depthwise::direct {

enum class Window { kCausal, kSpaced };

inline constexpr int kCausalThreads = 256, kCausalWidth = 4;
inline constexpr int kCausalSlots = 2;  // of a thread, forward
inline constexpr int kBlockThreads = 128, kSpacedWidth = 7;

// A channel's rows are laid end to end as slots: those of y forward, and those of x backward. A
// causal slot is kSpan positions, and each warp takes `run` of them. A spaced one is a vector, and
// each block takes `run`.
struct Plan : BlockPlan {
  int slots, run;
  SmallDivider slots_per_row;
  Places places;
  Window window;
};

struct Rates;

struct Family {
  static constexpr std::string_view kName = "direct";
  static constexpr Arch kArch = Arch::kPortable;
  using Plan = direct::Plan;
  using Rates = direct::Rates;
  static void candidates(const Problem&, Emit<Plan>);
  static Traits traits(const Plan&);
  static Work work(const Problem&, const Plan&, const Rates&);
  static void launch(device::Stream, const Plan&, const Arguments&);
};

}  // namespace jax_ops::depthwise::direct
