// Channels first, in rows of whole vectors. A thread loads its own window, mostly from the caches:
// a causal one, one near its outputs, or one whose taps are spaced by whole vectors.
#pragma once

#include "ops/conv/depthwise/problem.h"

namespace jax_ops::depthwise::direct {

inline constexpr int kCausalThreads = 256, kCausalWidth = 4;
inline constexpr int kCausalSlots = 2;  // of a thread, forward

// A channel's slots are counted across its rows. Each warp takes `run` of them.
struct CausalPlan {
  device::Grid grid;
  int slots, run;
  int64_t row_pitch, parts;
  SmallDivider slots_per_row, channels, blocks_per_channel;
};

inline constexpr int kSpacedThreads = 128, kSpacedWidth = 7;

// A channel's vectors are counted across its rows: those of y forward, and those of x backward.
struct SpacedPlan {
  device::Grid grid;
  int vectors, vectors_per_block;
  int64_t parts;
  SmallDivider vectors_per_row, channels, blocks_per_channel;
};

// How far taps may lie from their output. The first that fits is taken.
inline constexpr int kNearReaches[] = {4, 8};

struct NearPlan : SpacedPlan {
  int shape;
  uint32_t places;  // a bit for each that has a tap
  bool prefetches;
  int64_t row_pitch;
  SmallDivider dilation;
};

struct Rates;

struct CausalFamily {
  static constexpr std::string_view kName = "direct";
  static constexpr Arch kArch = Arch::kPortable;
  using Plan = direct::CausalPlan;
  using Rates = direct::Rates;
  static void candidates(const Problem&, Gpu, Emit<Plan>);
  static Traits traits(const Plan&);
  static Work work(const Problem&, const Plan&, const Rates&);
  static void launch(device::Stream, const Plan&, const Arguments&);
};

struct NearFamily {
  static constexpr std::string_view kName = "direct";
  static constexpr Arch kArch = Arch::kPortable;
  using Plan = direct::NearPlan;
  using Rates = direct::Rates;
  static void candidates(const Problem&, Gpu, Emit<Plan>);
  static Traits traits(const Plan&);
  static Work work(const Problem&, const Plan&, const Rates&);
  static void launch(device::Stream, const Plan&, const Arguments&);
};

struct SpacedFamily {
  static constexpr std::string_view kName = "direct";
  static constexpr Arch kArch = Arch::kPortable;
  using Plan = direct::SpacedPlan;
  using Rates = direct::Rates;
  static void candidates(const Problem&, Gpu, Emit<Plan>);
  static Traits traits(const Plan&);
  static Work work(const Problem&, const Plan&, const Rates&);
  static void launch(device::Stream, const Plan&, const Arguments&);
};

}  // namespace jax_ops::depthwise::direct
