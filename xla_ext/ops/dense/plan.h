// The tiled kernels multiply rows of x, which they read from shared memory at any offset, by
// columns that need no offset: a product has a row for each window and the weights as columns, and
// a correlation has a row for each channel and tap and dy as columns.
#pragma once

#include <optional>

#include "ops/dense/problem.h"

namespace jax_ops::dense {

// A team is four warps, which multiply tiles of 64 rows by 32 bytes of reduction index in a step.
inline constexpr int kTeamThreads = 4 * kWarp, kMaxTeams = 4, kTileRows = 64, kStepBytes = 32;

inline constexpr int kHopperSharedBytes = 227 * 1024;

struct TeamShape {
  int columns, tiles;

  // Teams with few sums need few registers, so a multiprocessor holds more of them.
  constexpr int resident() const { return columns * tiles <= 64 ? 6 : kMaxTeams; }
};

inline constexpr TeamShape kShapes[] = {{8, 2}, {32, 1}, {32, 2}, {48, 2}, {64, 2}, {128, 1}};

// A rectangle that a block copies to shared memory in pieces of 2, 4 or 16 bytes.
struct CopyPlan {
  int piece_bytes, lines, lines_at_once;
  SmallDivider pieces;  // of a line
};

// The same as `count` boxes, or none if it cannot be. Each begins `lines` and `vectors` after the
// last, and boxes that lie side by side are panels.
struct BoxPlan {
  int count, height, bytes, lines, vectors;
};

// The part of x that a stage holds, in x's own order: a few taps of a few channels of a few
// windows. Taps that lie farther apart than the windows reach get a segment each.
struct InputPlan {
  CopyPlan copy;
  BoxPlan boxes;
  bool channels_last;
  int channels, taps, windows, segments;
  int pitch, segment_bytes;
  // Teams can read 16-bit elements at any position only with channels last, so others are turned.
  bool turned;
  int turned_pitch, turns;
  SmallDivider octets, runs;
  // With an even stride, a vector is skipped every 2^gap_bits positions, or else all windows would
  // begin in the same banks.
  int gap_bits, tap_positions;
  int channel_bytes, position_bytes, tap_bytes,
      window_bytes;  // from one to the next, as teams read

  JAX_OPS_INLINE int gaps_before(int position) const {
    return (position >> gap_bits) * kVectorBytes;
  }
};

inline constexpr int kNoGaps = 30;

// What the two kernels share. The teams share out the block's rows, and 2^split_bits of them share
// out the steps of the same rows.
//
// Shared memory holds the stages, each with its columns and then x; x once more, if it is turned;
// the stages' Arrivals; and a product's table of columns.
struct BlockPlan {
  device::Grid grid;
  int shape, split_bits, rows;
  int depth, stage_bytes, columns_bytes, turned_offset, arrivals_offset;
  int boxed_bytes;  // of a stage; this and the next depend on the device, and the launch sets them
  bool has_pieces;
  InputPlan input;
  // Sums leave through a stage's memory, 2^chunk_bits columns at a time.
  int chunk_bits, row_pitch, column_pitch, split_pitch;
  SmallDivider column_tiles, channel_tiles, tap_tiles, window_tiles, sets;
  float cycles;  // an estimate
};

// Where each column goes, and its bias.
inline constexpr int kColumnTableBytes = 128 * (16 + 4);

// Columns [first, end) are these phases of every out, in y's order: phases within outs, or with
// channels last outs within phases.
struct ColumnKind {
  int first, end, first_phase;
  SmallDivider inner;
};

struct Column {
  int out, phase;
  bool is_short, exists;

  // Column `index` of the tile that begins at column `first`.
  JAX_OPS_INLINE Column(const ColumnKind (&kinds)[2], bool channels_last, int first, int index)
      : is_short(first >= kinds[1].first) {
    ColumnKind kind = kinds[0];
    if (is_short) kind = kinds[1];
    const int column = first + index;
    const auto [outer, inner] = kind.inner.divide(column - kind.first);
    out = channels_last ? inner : outer;
    phase = kind.first_phase + (channels_last ? outer : inner);
    exists = column < kind.end;
  }
};

// Threads store a chunk in lines of 2^bits sums that are adjacent in y: of one row with channels
// last, and otherwise of a few phases. A thread's next sums lie `step` rows or columns on, which is
// `pitch` in the chunk and `stride` in y.
struct StorePlan {
  int bits, mask, step, pitch;
  int64_t row_stride, stride;
};

inline constexpr int kCounterBytes = 1024;

// An item is one tile of the result. Blocks take items in turn, and the pipeline runs across them.
struct ProductPlan : BlockPlan {
  bool unfolded;  // each tap is staged as a channel of its own, so few channels still fill a step
  bool overlaid;  // likewise, but those channels overlap in one line of x
  int advance;    // windows from one tile to the next
  int channels, taps;  // of a stage's reduction index
  int items, table_offset;
  int packed_bytes;  // the weights are first laid out stage by stage in the workspace, unless 0
  CopyPlan weights;  // otherwise
  bool columns_adjacent;  // in the weights, and so the lines of that copy are reduction indices
  bool vector_results, plain_results;
  int inner_bits;  // with channels first, a line has two to this many phases
  StorePlan stores;
  SmallDivider stages, blocks, batch, steps_of_tap, terms;
  // The short phases begin a tile of their own, which leaves out the first tap.
  ColumnKind kinds[2];
  // With too few items to fill the GPU, `parts` blocks share one, and take so many stages each. In
  // the workspace, the weights are then followed by a counter for each item, and the parts' sums.
  SmallDivider parts;
  int part_stages;
};

// A block sums one tile of the weights' gradient over every `parts`-th tile of windows.
struct CorrelationPlan : BlockPlan {
  CopyPlan dy;
  BoxPlan dy_boxes;
  int items, parts;
  int bias_bits;  // two to this many tiles of rows share out the sums of dy
  SmallDivider groups, channels, taps;
};

// A 16-bit product with channels first whose weights stay in shared memory. An item is one tile of
// windows. Shared memory holds the weights, x as it arrives, x turned, the Arrivals and the biases.
struct ResidentPlan : ProductPlan {};

inline constexpr int kResidentColumns[] = {16, 32, 64}, kResidentTiles = 2;

// Both gradients of a convolution that fans one channel out. An item is kTileRows windows, of which
// the first `halo` belong to the item before it. Each of its stages holds kTileRows outs of dy for
// each team, and then a line of x for each tap. Behind the stages lie the weights, with a line for
// each tap, and each team's sums for dx.
struct FanPlan : BlockPlan {
  CopyPlan dy;
  BoxPlan dy_boxes;
  int items, parts, rounds, halo;
  int weights_offset, spread_offset;
  SmallDivider groups, stride;
};

inline constexpr int kFanTaps = 16, kFanRounds = 2, kFanPitch = kTileRows + 4;

// Index i of an axis, as (outer, inner), lies at an offset, and at position inner * step + origin.
struct Axis {
  SmallDivider inner;
  int count, outer_stride, inner_stride, step, origin;
};

// An element lies at the sum of its axes' offsets, and exists if their positions add up to one
// in [0, length).
struct Matrix {
  void* data;
  int64_t group_stride, set_stride, origin;
  Axis lines, terms;
  int length;
  bool terms_adjacent;  // in memory, rather than lines
  bool has_vectors;     // every four terms are an aligned vector, which exists whole or not at all
};

inline constexpr int kSmallThreads = kMaxTeams * kTeamThreads, kSmallColumns = 16, kSmallShapes = 4;
inline constexpr int kPanelTerms = device::kPanelLineBytes / sizeof(float);

// Each result is a line of `rows` times a line of `columns`, and the results' terms are the
// columns. A product's rows are its weights, and a correlation's columns are dy.
struct SmallTask {
  int blocks, tile_rows, panels, outs;
  SmallDivider column_tiles, row_tiles, sets;
  Matrix rows, columns, results;
  Type type;  // of the results
  Operand bias;
  Activation activation;
  void* before;
  reduce::Sums column_sums;
};

// One task, or two that share the multiprocessors.
struct SmallPlan {
  device::Grid grid;
  int shape;
  std::vector<SmallTask> tasks;
  float cycles;  // an estimate
};

// Either may be null.
std::optional<SmallPlan> plan_small(const Product*, const Correlation*, int shared_bytes);

double cycles_of(const Product&, const ProductPlan&);
double cycles_of(const Correlation&, const CorrelationPlan&, int resident_blocks);

// Each is empty where only the general kernel will do.
std::optional<ProductPlan> plan_product(const Product&, int64_t workspace_bytes, int shared_bytes);
std::optional<CorrelationPlan> plan_correlation(const Correlation&, int64_t max_parts,
                                                int shared_bytes);

std::optional<ResidentPlan> plan_resident(const Product&, int64_t workspace_bytes,
                                          int shared_bytes);
std::optional<FanPlan> plan_fan(const Correlation&, int64_t max_parts, int shared_bytes);

int64_t general_parts(const Correlation& correlation, int64_t max_parts);

int64_t product_workspace_bytes(int64_t sets, int64_t outs, int64_t channels, int64_t taps,
                                int element_bytes);
inline constexpr int64_t kMaxPartialBytes = 32 << 20;
int64_t correlation_workspace_bytes(int64_t windows, int64_t sums, bool f64);

void pack_weights(device::Stream, const Product&, const ProductPlan&, int columns, void* workspace);
void launch(device::Stream, const Product&, const ProductPlan&, void* workspace);
void launch(device::Stream, const Correlation&, const CorrelationPlan&);
void launch(device::Stream, const Product&, const ResidentPlan&, void* workspace);
void launch(device::Stream, const Correlation&, const FanPlan&, const Operand& weight, void* dx);
void launch(device::Stream, const SmallPlan&);
void launch_general(device::Stream, const Product&);
void launch_general(device::Stream, const Correlation&, int64_t parts);

}  // namespace jax_ops::dense
