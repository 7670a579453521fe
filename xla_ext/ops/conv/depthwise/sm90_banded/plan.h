// Hopper's kernels for many taps. A channel's convolution is a product with a banded
// matrix, so the tensor cores can make it.
#pragma once

#include <optional>
#include <variant>

#include "ops/conv/depthwise/common/plan.h"

namespace jax_ops::depthwise::sm90_banded {

// A tile is kBandChannels by kBandPositions, and a warp has two of its channels. Each channel's
// positions are eight runs, which are the columns of a product, of two chunks, which are its rows.
inline constexpr int kBandChannels = 32, kBandChunk = 16, kBandPositions = 8 * 2 * kBandChunk;
inline constexpr int kBandThreads = kBandChannels / 2 * kWarp;
// How many chunks a chunk's windows may span. The first that fits is taken.
inline constexpr int kBandSteps[] = {2, 3, 5, 9};
// So many of them can be fused, with slices, an activation and a gate before the convolution.
inline constexpr int kFusedShapes = 2;
// Backward, those keep a tile of x and of its gate as they came, for each stage.
inline constexpr int kKeptBytes = 2 * kBandChannels * kBandPositions * 2;
// So many bfloat16 numbers add up to any weight.
inline constexpr int kBandTerms = 3;

// Where things lie in a block's shared memory, in bytes.
struct BandLayout {
  int steps;
  bool backward;

  // A line has a spare vector after each run, and an odd number of them in all, so that neither
  // the runs nor the lines begin in the same banks.
  static JAX_OPS_INLINE constexpr int place(int vector) {
    return (vector + vector / 4) * kVectorBytes;
  }
  static JAX_OPS_INLINE constexpr int pitch_of(int steps) {
    return place(kBandPositions / 8 + steps / 2 * 4) | kVectorBytes;
  }

  JAX_OPS_INLINE constexpr int window_pitch() const { return pitch_of(steps); }
  JAX_OPS_INLINE constexpr int x_pitch() const { return pitch_of(1); }
  JAX_OPS_INLINE constexpr int x_offset() const { return kBandChannels * window_pitch(); }
  JAX_OPS_INLINE constexpr int stage() const {
    return x_offset() + backward * kBandChannels * x_pitch();
  }
  // A channel has this many words in each term of its band, and floats for its slow sums.
  JAX_OPS_INLINE constexpr int words() const { return (steps + 1) * kBandChunk; }
  JAX_OPS_INLINE constexpr int table() const { return kBandChannels * words() * 4; }
  JAX_OPS_INLINE constexpr int bands_offset() const { return 2 * stage() + backward * table(); }
};

// The kernel takes windows of a `source`, x or dy, to a result, y or dx. A tile's windows begin
// `lead` before it, and tap k lies `first_place + k * tap_step` into a window.
struct TilePlan : BlockPlan {
  int shape, terms;
  int source_length, length, lead, first_place, tap_step;
  int items;
  SmallDivider position_tiles, dilation;
};

// Past the widest of those, long.cuh takes the filter in pieces. A warp's outputs are eight runs.
inline constexpr int kLeastLongWidth = 122, kLongRun = 128, kLongOutputs = 8 * kLongRun,
                     kLongPiece = kLongOutputs - kBandChunk;
// In shared memory, for each term.
inline constexpr int kLongWindowBytes = 2 * kLongOutputs / kLongRun * (kLongRun + 8) * 2,
                     kLongBandBytes = (kLongOutputs + kWarp) * 4;

constexpr int terms_of(int element_bytes, bool is_f16) {
  return element_bytes == 4 ? kBandTerms : 1 + is_f16;
}

struct LongPass : BlockPlan {
  bool is_dgrad;
  int pad, filter_terms;
  SmallDivider tiles, phases;
  // Of a wgrad, whose items are the pieces of each phase of each row.
  SmallDivider pieces;
  int items, splits;
};

// One of the passes may have no blocks.
struct LongPlan {
  LongPass signal, wgrad;
};

struct Rates;

std::optional<LongPlan> plan_long(const Problem&);
Work work_of(const Problem&, const LongPlan&, const Rates&);
void launch_long(device::Stream, const LongPlan&, const Arguments&);

struct Family {
  static constexpr std::string_view kName = "sm90_banded";
  static constexpr Arch kArch = Arch::kSm90aOnly;
  static constexpr bool kFuses = true;
  using Plan = std::variant<TilePlan, LongPlan>;
  using Rates = sm90_banded::Rates;
  static void candidates(const Problem&, Emit<Plan>);
  static Traits traits(const Plan&);
  static Work work(const Problem&, const Plan&, const Rates&);
  static void launch(device::Stream, const Plan&, const Arguments&);
};

}  // namespace jax_ops::depthwise::sm90_banded
