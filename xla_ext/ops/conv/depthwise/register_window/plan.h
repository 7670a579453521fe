// Channels last, or widely dilated. A thread walks along a few channels, with their windows in
// registers.
#pragma once

#include "ops/conv/depthwise/common/plan.h"

namespace jax_ops::depthwise::register_window {

inline constexpr int kBlockThreads = 128;

struct TileShape {
  int min_width, history;  // serves widths up to history + 1
  int channels, steps;     // a thread's tile
  int min_blocks;
  int max_steps = INT32_MAX;  // in one phase of a row
  // Which numbers of channels it serves, if they are last.
  enum { kMultiples, kOdd, kNone } counts = kMultiples;
};

// The first that fits is taken.
inline constexpr TileShape kFpropShapes[] = {
    {1, 3, 8, 4, 3, 4}, {1, 3, 4, 8, 4},
    {1, 8, 2, 8, 4},    {1, 3, 1, 16, 6, INT32_MAX, TileShape::kNone},
    {1, 8, 1, 8, 6},    {10, 16, 2, 8, 3},
    {18, 32, 2, 8, 2},  {10, 32, 1, 16, 3}};
inline constexpr TileShape kBackwardShapes[] = {
    {1, 3, 2, 8, 4}, {1, 8, 2, 8, 3}, {1, 8, 1, 8, 4}, {10, 16, 1, 8, 3}, {18, 32, 1, 8, 2}};

inline constexpr TileShape kMirroredShapes[] = {{1, 3, 4, 4, 4, 16},
                                                {1, 3, 1, 8, 7, 128, TileShape::kOdd},
                                                {5, 8, 2, 8, 3},
                                                {10, 16, 2, 8, 2},
                                                {18, 32, 1, 16, 2}};

// A lean one has no prologue and no gate, and so has registers for more steps.
struct FusedShape : TileShape {
  bool is_lean;
};

inline constexpr FusedShape kFusedFpropShapes[] = {{{1, 3, 4, 8, 3}, true},
                                                   {{1, 3, 4, 4, 3}, false}};
inline constexpr FusedShape kFusedBackwardShapes[] = {{{1, 3, 2, 8, 3}, true},
                                                      {{1, 3, 4, 4, 2}, false}};

// An item is `run` steps of one dilation phase of one batch row. Each row of a block takes its own.
struct Plan : BlockPlan {
  int shape;
  int lane_bits;  // threads across channels
  int run;
  int origin, end;   // the positions that the items cover
  int first_window;  // where output 0's window ends
  int64_t step_bytes;
  int items;
  SmallDivider phases, runs, dilation;
  SmallDivider width;
  bool is_mirrored;  // the forward walk of the `mirrored` convolution makes both gradients
};

// The convolution that takes dy to dx, once its taps are reversed.
template <typename Conv>
Conv mirrored(Conv conv) {
  std::swap(conv.length, conv.out_length);
  conv.pad = conv.reach() - conv.pad;
  return conv;
}

struct Rates;

struct Family {
  static constexpr std::string_view kName = "register_window";
  static constexpr Arch kArch = Arch::kPortable;
  static constexpr bool kFuses = true;
  using Plan = register_window::Plan;
  using Rates = register_window::Rates;
  static void candidates(const Problem&, Emit<Plan>);
  static Traits traits(const Plan&);
  static Work work(const Problem&, const Plan&, const Rates&);
  static void launch(device::Stream, const Plan&, const Arguments&);
};

void launch_mirrored(device::Stream, const Plan&, const Arguments&);
void launch_backward(device::Stream, const Plan&, const Arguments&);
void launch_fused(device::Stream, const Plan&, const Arguments&);

}  // namespace jax_ops::depthwise::register_window
