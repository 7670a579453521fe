// Hopper's warp-specialized kernels: producer warps fill a ring of stages while consumer warpgroups
// empty it. The fprop numbers the windows straight through the batch, so a tile may span several
// rows. The wgrad is for TF32.
#pragma once

#include "ops/conv/dense/common/plan.h"

namespace jax_ops::dense::sm90_specialized {

struct TileShape {
  int columns, tiles;

  constexpr int sums() const { return columns * tiles / 2; }  // of a thread
  // Its consumers take registers from as many producers.
  constexpr bool is_wide() const { return sums() > 64; }
  constexpr int batch() const { return is_wide() ? 8 : 6; }  // the most steps between two waits
  constexpr bool takes_runs() const { return columns >= 96; }
  // Warpgroups of both kinds on a multiprocessor.
  constexpr int resident() const { return sums() <= 32 ? 6 : 4; }
};

inline constexpr TileShape kTileShapes[] = {{16, 2}, {32, 1}, {32, 2},  {48, 2}, {64, 1},
                                            {64, 2}, {96, 2}, {128, 1}, {128, 2}};
inline constexpr int kMaxDepth = 8;

// How many multiprocessors such clusters can fill. They come in groups, which clusters of over two
// blocks do not divide. The groups differ between cards of a model, so the shares are one H100's.
inline int clustered(Gpu gpu, int cluster) {
  return most(gpu.multiprocessors * (cluster <= 2 ? 132 : cluster == 3 ? 117 : 120) / 132, cluster);
}

// A producer has this many elements on their way through its registers.
inline constexpr int kGathered = 32;
// A *run* is so many times 32 adjacent slots of a strip: a power of two, and one more for the halo.
JAX_OPS_INLINE constexpr int run_blocks(int element_bytes) { return 2 * element_bytes + 1; }

// How a stage holds x, whichever its order in memory. A *slot* is a position, and a *strip*
// is one vector of channels for each slot. Slots are sorted by their phase in the stride, and a
// *line* is a slot of each phase, so adjacent windows begin in adjacent vectors. In each row of the
// batch, `halo` lines follow that of the last window.
struct SlotPlan {
  const void* data;
  int64_t instance_stride;
  int batch_stride, channel_stride, position_stride;
  int batch, length, channels, stride, halo;
  SmallDivider count, row_lines, phases, strips;
  // A warp's task is 32 slots of `rounds` strips, which are one of `batches`.
  SmallDivider batches;
  int rounds, phase_bytes, line_bytes, strip_bytes, bytes;
  int piece_bytes;  // of an asynchronous copy, or 0 if the elements pass through registers
  bool channels_last;
  bool in_runs;  // a task is a run instead, which in long rows takes half the instructions

  JAX_OPS_INLINE int line_of(int window) const { return window + count.quotient(window) * halo; }

  // From a window's first vector to that of a strip, `distance` positions on.
  JAX_OPS_INLINE int offset(int distance, int strip) const {
    const auto [line, phase] = phases.divide(distance);
    return strip * strip_bytes + phase * phase_bytes + line * line_bytes;
  }
};

// A warp's sums leave through shared memory in chunks of so many columns.
inline constexpr int kChunkColumns = 32;

// A staged line has up to 32 elements, and padding that keeps a warp's writes in different banks.
JAX_OPS_INLINE constexpr int staged_pitch(int element_bytes, bool channels_last) {
  return 32 * element_bytes + (element_bytes == 4 && channels_last ? 32 : 16);
}

JAX_OPS_INLINE constexpr int adjacent_outs(int element_bytes, int columns) {
  return element_bytes == 2 && columns % 32 == 0 ? 8 : 4;
}

// What the weights of an fprop look like in a stage: a vector for each column of each term, with
// strips within taps, and zeros to fill the last step.
struct WeightPlan {
  Operand source;
  int origin, group_stride, out_stride, channel_stride, tap_stride;
  int bytes;  // of a stage
  SmallDivider terms, taps, quads;
  ColumnKind kinds[2];
};

// Two to the `lane_bits` of a warp lie along a staged line, and each stores `bytes`. With channels
// last, sums need no staging if the columns are shuffled so that a lane has `adjacent` outs.
struct StorePlan {
  void *y, *preactivation;
  int64_t instance_stride;
  int batch_stride, channel_stride, position_stride, length, out_stride, out_offset;
  int bytes, lane_bits, pitch, adjacent;
  bool channels_last;
  bool has_even_lines;  // a lane's lie equally far apart in y, and all land or none
  Epilogue epilogue;
  // A chunk of the residual is staged where the sums will be, and one of the factors further on.
  Sources sources;
  int factors_offset;

  // Where the tensor cores have a column.
  JAX_OPS_INLINE int place_of(int column) const {
    if (adjacent == 8) return (column & ~30) | (column & 6) << 2 | (column >> 2 & 6);
    return adjacent == 4 ? (column & ~14) | (column & 2) << 2 | (column >> 1 & 6) : column;
  }
};

// A *term* is a strip of x at one tap, and a tile of the weights is `taps` taps of x's strips. The
// consumers come first in a block, and the producers after them. An item is one tile of the result,
// and clusters take items in turn. If a cluster has several blocks, it takes one item, and each
// block `split_stages` of its stages.
//
// Shared memory holds the ring's x, the weights, each warp's way out, the offset of each term, and
// the mbarriers. In the end the sums of a cluster's other blocks take the weights' place. They keep
// out of x's, where racecheck can take a copy that has been awaited for one still under way.
struct Plan {
  device::Grid grid;
  int shape, consumers, depth, mbarriers_offset;
  int taps, all_taps, dilation, pad, windows, outs;
  Type type;
  SlotPlan x;
  SmallDivider cluster, column_tiles, tap_tiles, groups;
  WeightPlan weights;
  StorePlan stores;
  SmallDivider window_tiles;
  int items, clusters, stages, split_stages;
  bool resident;     // a block keeps all its weights; otherwise they have a ring too
  int packed_bytes;  // the weights are first laid out in the workspace, unless 0
  int weights_offset, stores_offset, warp_bytes, table_offset, table_steps;

  int rows() const { return consumers * kTileShapes[shape].tiles * kTileRows; }
};

// A *quad* is four adjacent channels, and an *octet* is eight quads.
inline constexpr int kQuad = 4, kOctet = 8 * kQuad, kStepWindows = kStepBytes / sizeof(float);

struct WgradShape {
  int columns, consumers;

  // Staged sums meet in few banks if a unit's take nine vectors, and a column's an odd number.
  constexpr int column_pitch() const { return (4 * consumers * 9 + 1) * kQuad; }
};

inline constexpr WgradShape kWgradShapes[] = {{64, 3}, {96, 3}, {128, 2}, {128, 3}};
inline constexpr int kWgradDepth = 3, kWgradMbarriers = 2 * kWgradDepth + 3;

// How TMA brings some octets of a float32 signal to a stage. With channels last each is a panel.
// With channels first a line of the tensor map is a quad's four rows, which is whole vectors at any
// length, and box i has channel i of every quad. What lies past the end of a row is then no zero.
struct QuadPlan {
  int offset, box_bytes, box_pitch, lines, pitch;
  int stride, pad, length;
  int origins[2 * kQuad];  // with channels first, of the first quad at the windows 0 and 4
};

// A *unit* is the 32 rows of a warp: eight of the pairs of an octet's quads and the taps.
// A block has some adjacent units and `columns` outs, and sums over every `splits`-th item,
// which is a stage's `windows`.
//
// Shared memory holds the ring, two stages' dy as strips, and the mbarriers. In the end the sums
// take the place of the first two.
struct WgradPlan {
  static constexpr int depth = kWgradDepth;
  device::Grid grid;
  int shape, consumers, units, windows, items, splits;
  int stage_bytes, strips_offset, strips_bytes, mbarriers_offset;
  bool taps_within_quads;  // as the lanes of a unit have them; otherwise a unit has one tap
  bool taps_apart;         // with channels last, each unit has a panel of its own
  int conflicts;           // how many turns the banks need for a read of x
  QuadPlan x, dy;
  SmallDivider taps, row_tiles, column_tiles, window_tiles, groups, instances;
};

struct Rates;

struct FpropFamily {
  static constexpr std::string_view kName = "sm90_specialized";
  static constexpr Arch kArch = Arch::kSm90aOnly;
  static constexpr bool kFuses = true;
  using Plan = sm90_specialized::Plan;
  using Rates = sm90_specialized::Rates;
  static void candidates(const Problem&, Emit<Plan>);
  static Traits traits(const Plan&);
  static Work work(const Problem&, const Plan&, const Rates&);
  static void launch(device::Stream, const Plan&, const Arguments&);
};

struct WgradFamily {
  static constexpr std::string_view kName = "sm90_specialized";
  static constexpr Arch kArch = Arch::kSm90aOnly;
  using Plan = WgradPlan;
  using Rates = sm90_specialized::Rates;
  static void candidates(const Problem&, Emit<Plan>);
  static Traits traits(const Plan&);
  static Work work(const Problem&, const Plan&, const Rates&);
  static void launch(device::Stream, const Plan&, const Arguments&);
};

}  // namespace jax_ops::dense::sm90_specialized
