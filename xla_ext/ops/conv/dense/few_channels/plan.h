// Kernels for a layer with very few channels on one side, the *thin* one. Nearly all the memory
// traffic is on the *wide* side, so that goes straight between memory and the tensor cores'
// registers, once, a square of channels and positions to a warp.
#pragma once

#include "ops/conv/dense/problem.h"

namespace jax_ops::dense::few_channels {

inline constexpr int kThinTerms = 16, kThinChannels = 4, kSquare = 32;
inline constexpr int kSpreadWarps = 8, kGatherWarps = 16;
// Storing half of a 32-byte sector is slow. Where f32 rows can begin halfway through one, Spread's
// squares overlap by a sector.
inline constexpr int kOverlappedStep = kSquare - 8;

// Of a channel's gradients in shared memory: its terms, and then its bias.
inline constexpr int kTotalsPitch = kThinTerms + 4;

// Each position of `wide` has a window of `thin`, whose channels and taps are its *terms*.
struct Layer {
  Signal wide, thin;
  Type type;
  int channels, thin_channels, terms, dilation, pad;
  SmallDivider taps, stride;
  int origin, wide_stride, thin_stride, tap_stride;  // in the weights
  bool x_is_thin;
};

// A block's warps lie `across` the channels and then along a tile of `windows`, of which the first
// `halo` belong to the tile before. It takes every `splits`-th of the `items`, which are such
// tiles.
struct BasePlan : Layer {
  device::Grid grid;
  int windows, halo, items, splits;
  int square_step, tile_step;  // in windows
  SmallDivider across, channel_tiles, instances, window_tiles;
  int batch;
  int window_stride;             // in the thin side
  int last_tap;                  // its position in window 0
  int first_inside, end_inside;  // the windows that take in no padding
  Operand weight;
  Epilogue epilogue;
  void* preactivation;
};

// Makes the wide side from the thin one.
struct SpreadPlan : BasePlan {};

// Reads the wide side, and makes the thin `result`, the parameters' gradients, or both.
//
// Shared memory holds each warp's square if it must be transposed, and then two halves, for this
// item and the last. A half has `phase_lines` for each channel and each phase of the stride: one
// for each of its taps and each warp across. In the end each warp's share of the gradients takes
// their place.
struct GatherPlan : BasePlan {
  void* result;
  reduce::SumPair sums;
  SmallDivider owned;  // positions of the result, in an item
  int results;         // those of all channels
  int phases, phase_lines;
  int full_phases;  // the others have one tap less
  int pitch, staged_offset, half_floats;
};

struct Rates;

struct SpreadFamily {
  static constexpr std::string_view kName = "few_channels";
  static constexpr Arch kArch = Arch::kSm90aToo;
  using Plan = few_channels::SpreadPlan;
  using Rates = few_channels::Rates;
  static void candidates(const Problem&, Emit<Plan>);
  static Traits traits(const Plan&);
  static Work work(const Problem&, const Plan&, const Rates&);
  static void launch(device::Stream, const Plan&, const Arguments&);
};

struct GatherFamily {
  static constexpr std::string_view kName = "few_channels";
  static constexpr Arch kArch = Arch::kSm90aToo;
  using Plan = few_channels::GatherPlan;
  using Rates = few_channels::Rates;
  static void candidates(const Problem&, Emit<Plan>);
  static Traits traits(const Plan&);
  static Work work(const Problem&, const Plan&, const Rates&);
  static void launch(device::Stream, const Plan&, const Arguments&);
};

}  // namespace jax_ops::dense::few_channels
