// Nine families of kernel serve the depthwise convolution, and the first that fits is taken:
// - banded (banded_plan.h): many taps in 16 bits, on Hopper's tensor cores.
// - causal: channels first, with a few taps that all lie behind their output.
// - short: channels first, with rows so short that a thread takes whole ones.
// - spaced: channels first, dilated by whole vectors. A thread loads a vector for each tap.
// - near: channels first, 16-bit rows of whole vectors. A thread loads all of its own window.
// - walk: channels last, or widely dilated. A thread keeps a few channels' windows in registers.
// - slide: channels first. The lanes of a warp hold adjacent pieces of one channel.
// - tiled (tiled_plan.h): strides, multipliers and many taps, through shared memory.
// - general: anything else, such as f64.
#pragma once

#include <optional>

#include "base/convolution.h"
#include "ops/reduce/partials.h"

namespace jax_ops::depthwise {

// `state` holds the `pad` inputs before x. `taps` is [batch, out_length]: how many of each
// window's last taps count. It is uint8, or int32 for kernels wider than 255.
struct Arrays {
  Operand x, weight, bias, state, taps, dy;
  void *y, *dx, *dstate;
  reduce::SumPair sums;  // dweight and dbias
};

// What a plan needs to know beyond the shapes.
struct Request {
  bool backward, has_state, has_taps;
  bool shares_signal;  // some groups read the same x or dy
  int64_t max_parts;   // of the parameter gradients, as the workspace allows
};

inline bool is_causal(const Convolution& conv) {
  return conv.stride == 1 && conv.pad == conv.reach() && conv.out_length == conv.length &&
         conv.channels == conv.out_channels;
}

// Whether a backward pass over `extent` positions would spend its time between the inputs and the
// outputs, where a huge padding or dilation leaves nothing to do.
inline bool is_mostly_gap(const Convolution& conv, int64_t extent) {
  return extent > 2 * (conv.length + conv.out_length) + 1024;
}

// Past this a tile has too few runs, and their lanes share too few banks.
inline constexpr int64_t kMaxTiledStride = 16;

// ---- walk

inline constexpr int kWalkThreads = 128;

struct WalkShape {
  int min_width, history;  // serves widths up to history + 1
  int channels, steps;     // a thread's tile
  int min_blocks;
  int max_steps = INT32_MAX;  // in one phase of a row
  // Which numbers of channels it serves, if they are last.
  enum { kMultiples, kOdd, kNone } counts = kMultiples;
};

// The first that fits is taken.
inline constexpr WalkShape kWalkForward[] = {
    {1, 3, 8, 4, 3, 4}, {1, 3, 4, 8, 4},
    {1, 8, 2, 8, 4},    {1, 3, 1, 16, 6, INT32_MAX, WalkShape::kNone},
    {1, 8, 1, 8, 6},    {10, 16, 2, 8, 3},
    {18, 32, 2, 8, 2},  {10, 32, 1, 16, 3}};
inline constexpr WalkShape kWalkBackward[] = {
    {1, 3, 2, 8, 4}, {1, 8, 2, 8, 3}, {1, 8, 1, 8, 4}, {10, 16, 1, 8, 3}, {18, 32, 1, 8, 2}};

inline constexpr WalkShape kWalkMirrored[] = {{1, 3, 4, 4, 4, 16},
                                              {1, 3, 1, 8, 7, 128, WalkShape::kOdd},
                                              {5, 8, 2, 8, 3},
                                              {10, 16, 2, 8, 2},
                                              {18, 32, 1, 16, 2}};

// An item is `run` steps of one dilation phase of one batch row. Each row of a block takes its own.
struct WalkPlan {
  device::Grid grid;
  int shape;
  int lane_bits;  // threads across channels
  int run;
  int origin, end;   // the positions that the items cover
  int first_window;  // where output 0's window ends
  int64_t step_bytes;
  int items, parts;
  SmallDivider channel_tiles, blocks_per_tile, phases, runs, dilation;
  SmallDivider width;
};

std::optional<WalkPlan> plan_walk(const Convolution& conv, const Request& request);

// The convolution that takes dy to dx, once its taps are reversed.
inline Convolution mirrored(Convolution conv) {
  std::swap(conv.length, conv.out_length);
  conv.pad = conv.reach() - conv.pad;
  return conv;
}

// The walk of that convolution, for a backward pass that makes both dx and dweight.
struct MirroredPlan : WalkPlan {};

std::optional<MirroredPlan> plan_mirrored(const Convolution& conv, const Request& request);

// ---- slide

inline constexpr int kSlideThreads = 256;
inline constexpr int kSpan = 8;  // inputs that a lane holds

struct SlideShape {
  int left, right;  // how far taps may lie from their output
  int stride;
  // Rows may begin anywhere in a vector, and there may be a state or tap counts. Testing for these
  // at run time costs a third more instructions.
  bool irregular;
};

// The first that fits is taken.
inline constexpr SlideShape kSlideShapes[] = {{4, 4, 1, false}, {8, 8, 1, false},
                                              {8, 8, 2, false}, {4, 4, 1, true},
                                              {8, 8, 1, true},  {16, 16, 1, true}};

// A channel's rows are laid end to end as slots of kSpan inputs, with `gap` slots of padding before
// each. A warp takes 32 slots in a pass, of which `halo` at each end only lend their values.
struct SlidePlan {
  device::Grid grid;
  int shape;
  int gap, halo, slots, passes, passes_per_block;
  int span;         // from the first tap's place to the last's
  uint64_t places;  // a bit for each that has a tap
  int64_t parts;
  SmallDivider dilation, slots_per_row, channels, blocks_per_channel;
};

std::optional<SlidePlan> plan_slide(const Convolution& conv, const Request& request);

// ---- causal

inline constexpr int kCausalThreads = 256, kCausalWidth = 4;
inline constexpr int kCausalSlots = 2;  // of a thread, forward

// A channel's slots are counted across its rows. Each warp takes `run` of them.
struct CausalPlan {
  device::Grid grid;
  int slots, run;
  int64_t row_pitch, parts;
  SmallDivider slots_per_row, channels, blocks_per_channel;
};

std::optional<CausalPlan> plan_causal(const Convolution& conv, const Request& request);

// ---- spaced

inline constexpr int kSpacedThreads = 128, kSpacedWidth = 7;

// A channel's vectors are counted across its rows: those of y forward, and those of x backward.
struct SpacedPlan {
  device::Grid grid;
  int vectors, vectors_per_block;
  int64_t parts;
  SmallDivider vectors_per_row, channels, blocks_per_channel;
};

std::optional<SpacedPlan> plan_spaced(const Convolution& conv, const Request& request);

// ---- near

// How far taps may lie from their output. The first that fits is taken.
inline constexpr int kNearReaches[] = {4, 8};

struct NearPlan : SpacedPlan {
  int shape;
  uint32_t places;  // a bit for each that has a tap
  bool prefetches;
  int64_t row_pitch;
  SmallDivider dilation;
};

std::optional<NearPlan> plan_near(const Convolution& conv, const Request& request);

// ---- short

inline constexpr int kShortThreads = 128;
inline constexpr int kShortReach = 4;  // how far taps may lie from their output

// A span gives each thread a row: it is some channels of one batch row, or all of several. A tile
// is 2^span_bits spans, and a block takes every `parts`th tile of its channels.
struct ShortPlan {
  device::Grid grid;
  int64_t parts;
  int rows;  // of the batch, in a span
  int span_bits;
  int room;         // elements of shared memory for a span
  uint32_t places;  // a bit for each that has a tap
  SmallDivider channels, channel_tiles, blocks_per_tile;
};

std::optional<ShortPlan> plan_short(const Convolution& conv, const Request& request);

// ---- general

inline constexpr int kGeneralThreads = 256;
inline constexpr int kGeneralPositions = 8;  // of one thread
inline constexpr int kSummedTaps = 8;        // reduced between two barriers

// A block is 2^channel_bits channels by 2^position_bits positions, the contiguous axis fastest.
struct GeneralPlan {
  device::Grid grid;
  int channel_bits, position_bits;
  bool mirrored;  // backward: nothing is staged, and the sums stay in registers
  // Backward, a row has `inner_tiles` from `origin` on, over the inputs. The bias's gradient takes
  // each dy where its window begins, so the windows that begin elsewhere get tiles too, which lie
  // `outer_step` apart: `head_tiles` from `head` on, and then the rest from `tail` on.
  int64_t origin, inner_tiles, head, head_tiles, tail, outer_step;
  int64_t items, parts;
  Divider position_tiles, multiplier, stride;
  SmallDivider channel_tiles, blocks_per_tile, small_stride;
  int staged_taps, staged_length;  // backward: the cotangents that shared memory holds at once

  JAX_OPS_INLINE int64_t start_of(int64_t tile) const {
    if (tile < inner_tiles) return origin + (tile * kGeneralPositions << position_bits);
    const int64_t outer = tile - inner_tiles;
    return outer < head_tiles ? head + outer * outer_step
                              : tail + (outer - head_tiles) * outer_step;
  }
};

GeneralPlan plan_general(const Convolution& conv, const Request& request);

// ---- step: one position of a causal convolution, with the state that follows it

inline constexpr int kStepThreads = 128, kStepRows = 8;

// Never more than kMaxWorkspaceBytes, or than one unrounded copy of the sums if that is larger.
inline constexpr int64_t kMaxWorkspaceBytes = 16 << 20;
int64_t workspace_bytes(int64_t positions, int64_t sums, bool f64);

void launch_forward(device::Stream, const Convolution&, const WalkPlan&, const Arrays&);
void launch_forward(device::Stream, const Convolution&, const SlidePlan&, const Arrays&);
void launch_forward(device::Stream, const Convolution&, const GeneralPlan&, const Arrays&);
void launch_backward(device::Stream, const Convolution&, const WalkPlan&, const Arrays&);
void launch_backward(device::Stream, const Convolution&, const SlidePlan&, const Arrays&);
void launch_backward(device::Stream, const Convolution&, const GeneralPlan&, const Arrays&);
void launch_backward(device::Stream, const Convolution&, const MirroredPlan&, const Arrays&);
void launch_forward(device::Stream, const Convolution&, const SpacedPlan&, const Arrays&);
void launch_backward(device::Stream, const Convolution&, const SpacedPlan&, const Arrays&);
void launch_forward(device::Stream, const Convolution&, const CausalPlan&, const Arrays&);
void launch_backward(device::Stream, const Convolution&, const CausalPlan&, const Arrays&);
void launch_forward(device::Stream, const Convolution&, const ShortPlan&, const Arrays&);
void launch_backward(device::Stream, const Convolution&, const ShortPlan&, const Arrays&);
void launch_forward(device::Stream, const Convolution&, const NearPlan&, const Arrays&);
void launch_backward(device::Stream, const Convolution&, const NearPlan&, const Arrays&);
void launch_step(device::Stream, const Convolution&, const Arrays&, void* next_state);

}  // namespace jax_ops::depthwise
