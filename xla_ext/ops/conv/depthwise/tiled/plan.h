// Any stride, multiplier and width, in both layouts. A block copies a tile of each signal to
// shared memory as it is, and every phase of the stride is then a correlation of stride 1.
#pragma once

#include "ops/conv/depthwise/common/plan.h"

namespace jax_ops::depthwise::tiled {

inline constexpr int kBlockThreads = 256;

// The results that a thread makes at once. They span an odd number of words, so that lanes with
// adjacent runs use different banks.
constexpr int tiled_run(int element_bytes) { return element_bytes == 2 ? 18 : 17; }

// How many taps of dweight a thread may keep.
inline constexpr int kFewTaps = 4, kSomeTaps = 8, kManyTaps = 16;
inline constexpr int kTiledTotals = kManyTaps + 1;  // with a bias

// Up to this many taps in a phase, one pass makes all gradients.
constexpr int fused_taps(int64_t multiplier) {
  return multiplier == 1 ? kSomeTaps : multiplier == 2 ? 7 : 0;
}

// The part of a signal that a tile holds, as lines along the contiguous axis. The pitch equals the
// array's modulo a vector, so a vector that is aligned in one memory is aligned in the other.
struct TiledWindow {
  int channels, positions;
  int start, pitch;  // in elements of shared memory
  bool ragged;       // lines may begin or end within a vector
  // A thread copies a strand: vectors `step` positions apart, which are all aligned alike.
  int strands, step;
  SmallDivider strands_per_line;
};

// Deals out `count` tasks: each a channel, a phase and a piece of the tile's positions. The
// contiguous axis is fastest, and the phase lies between the two.
struct TiledTasks {
  int count;
  SmallDivider fastest, phases;
};

// A block keeps its channels, and takes every `parts`th tile of their batch rows. Tiles are
// measured in outputs, each of which stands for `stride` positions of the padded input.
struct Plan : BlockPlan {
  int channels, outputs;  // of a tile
  int origin, end;        // the outputs that a row's tiles cover
  int tiles;
  SmallDivider tiles_per_row, multiplier, stride, width;

  // Shared memory begins with each output channel's weights, phase by phase, and then its bias.
  int phase_taps, full_phases;  // the other phases have a tap less
  int weight_pitch;
  TiledWindow x, y, dx;  // backward, y is dy

  TiledTasks runs;  // of y or dx
  TiledTasks sums;  // one for a thread, whose phase also picks `summed_taps` of that phase's taps
  int summed_taps, slices, slice_length;
  bool fused;  // a task of the sums has a channel of x, all of its outs, and its slice of dx
};

struct Rates;

struct Family {
  static constexpr std::string_view kName = "tiled";
  static constexpr Arch kArch = Arch::kPortable;
  using Plan = tiled::Plan;
  using Rates = tiled::Rates;
  static void candidates(const Problem&, Emit<Plan>);
  static Traits traits(const Plan&);
  static Work work(const Problem&, const Plan&, const Rates&);
  static void launch(device::Stream, const Plan&, const Arguments&);
};

}  // namespace jax_ops::depthwise::tiled
