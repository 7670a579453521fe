// Hopper's kernel for a TF32 layer with stride 1 whose weights, or those of some of its outs, stay
// in shared memory. Warpgroups take tiles in turn, so one multiplies while the others store. In the
// backward pass one warpgroup makes dx, and two sum the parameters' gradients from the same stages.
#pragma once

#include "ops/conv/dense/common/plan.h"

namespace jax_ops::dense::sm90_resident_tf32 {

inline constexpr int kConsumers = 3, kWgradConsumers = 2, kMaxDepth = 12;
// The warps beside the one that fetches take each stage through a pullback.
inline constexpr int kPullbackThreads = kWarpgroupThreads - kWarp;
inline constexpr int kColumnCounts[] = {32, 64, 128};
// A vector has a quad of terms, and a warpgroup multiplies a batch of them at once.
inline constexpr int kQuad = 4, kStepTerms = 2 * kQuad, kBatchTerms = 4 * kStepTerms;
inline constexpr int kStagedPitch = kTileRows + kQuad;
// A warpgroup of the wgrad has this many sums in each row.
inline constexpr int kRowSums = 192;
inline constexpr int kMaxUnits = kWgradConsumers * kRowSums / kColumnCounts[0];

// A tile is kTileRows windows. A chunk is `height` channels, a unit is one tap of a chunk, and a
// stage is a box of x with one unit or with all of a chunk's. A block has `columns` outs of one
// group, and takes every `splits`-th of the `items`, which are tiles.
//
// With a wgrad, `fprop` goes from dy to dx, and a unit's rows times the layer's `input` at
// the tile's own positions are also the gradient of that unit's weights.
struct Plan {
  device::Grid grid;
  Fprop fprop;
  bool has_wgrad;
  int columns, warpgroups, items, splits;
  SmallDivider column_tiles, groups, instances, window_tiles, taps;
  int height, chunks, stage_taps, stages;  // of a tile
  int pitch, lines, stage_bytes;           // the pitch counts elements
  int depth;
  SmallDivider lap;  // by the depth
  // In its stage, a tap's first window is element (first_offset + tap * tap_offset) & offset_mask.
  int first_offset, tap_offset, offset_mask;
  bool whole_vectors;  // in the result's lines
  // Each unit's weights are strips, with a quad of terms for each column and one to spare.
  int unit_bytes, weights_offset, biases_offset, results_offset, stages_offset, mbarriers_offset;
  // The input as it arrives, and as strips. In the end the sums take the place of all else, with a
  // line for each channel of dy, and then dbias.
  Signal input;
  int input_offset, strips_offset, sums_pitch;
  struct Unit {
    int stage, tap, offset;
  } units[kMaxUnits + kWgradConsumers];  // those past the last are in stage `stages`
  int bias_tap;                          // the one that meets every position of dy
  reduce::SumPair sums;
  Pullback pullback;  // the preactivation's stages follow those of dy

  bool is_fused() const { return fprop.prologue || fprop.sources || pullback; }
};

struct Rates;

struct Family {
  static constexpr std::string_view kName = "sm90_resident_tf32";
  static constexpr Arch kArch = Arch::kSm90aOnly;
  static constexpr bool kFuses = true;
  using Plan = sm90_resident_tf32::Plan;
  using Rates = sm90_resident_tf32::Rates;
  static void candidates(const Problem&, Emit<Plan>);
  static Traits traits(const Plan&);
  static Work work(const Problem&, const Plan&, const Rates&);
  static void launch(device::Stream, const Plan&, const Arguments&);
};

}  // namespace jax_ops::dense::sm90_resident_tf32
