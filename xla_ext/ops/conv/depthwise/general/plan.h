// What no other family takes, such as float64. Every loop is sized at run time. It takes every
// fusion, so that an exported program runs on any GPU.
#pragma once

#include "ops/conv/depthwise/problem.h"

namespace jax_ops::depthwise::general {

inline constexpr int kBlockThreads = 256;
inline constexpr int kPositions = 8;   // of one thread
inline constexpr int kSummedTaps = 8;  // reduced between two barriers

// A block is 2^channel_bits channels by 2^position_bits positions, the contiguous axis fastest.
struct Plan {
  device::Grid grid;
  int channel_bits, position_bits;
  // A mirrored backward pass stages nothing, and keeps its sums in registers. At a long stride most
  // taps miss any one input, so that borrows the general dense kernels, which go by windows.
  enum Kernel { kPlain, kMirrored, kLongStride } kernel;
  // Backward, a row has `inner_tiles` from `origin` on, over the inputs. The bias's gradient takes
  // each dy where its window begins, so the windows that begin elsewhere get tiles too, which lie
  // `outer_step` apart: `head_tiles` from `head` on, and then the rest from `tail` on.
  int64_t origin, inner_tiles, head, head_tiles, tail, outer_step;
  int64_t items, parts;
  Divider position_tiles, multiplier, stride;
  SmallDivider channel_tiles, blocks_per_tile, small_stride;
  int staged_taps, staged_length;  // backward: the cotangents that shared memory holds at once

  JAX_OPS_INLINE int64_t start_of(int64_t tile) const {
    if (tile < inner_tiles) return origin + (tile * kPositions << position_bits);
    const int64_t outer = tile - inner_tiles;
    return outer < head_tiles ? head + outer * outer_step
                              : tail + (outer - head_tiles) * outer_step;
  }
};

struct Family {
  static constexpr std::string_view kName = "general";
  static constexpr Arch kArch = Arch::kPortable;
  static constexpr bool kFuses = true;
  using Plan = general::Plan;
  using Rates = NoRates;
  static void candidates(const Problem&, Emit<Plan>);
  static Traits traits(const Plan&);
  static Work work(const Problem&, const Plan&, const Rates&);
  static void launch(device::Stream, const Plan&, const Arguments&);
};

}  // namespace jax_ops::depthwise::general
