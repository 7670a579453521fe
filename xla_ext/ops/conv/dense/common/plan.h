// The parts of plans that several families have.
#pragma once

#include <optional>

#include "ops/conv/dense/problem.h"

namespace jax_ops::dense {

// A warpgroup is four warps, which multiply tiles of 64 rows by 32 bytes of reduction index in a
// step.
inline constexpr int kWarpgroupThreads = 4 * kWarp, kMaxWarpgroups = 4, kTileRows = 64,
                     kStepBytes = 32;

inline constexpr int kHopperSharedBytes = 227 * 1024;

struct WarpgroupShape {
  int columns, tiles;

  constexpr bool is_wide() const { return columns * tiles > 64; }

  // Warpgroups with few sums need few registers, so a multiprocessor holds more of them. But
  // mma.sync, unlike wgmma, takes both its operands from registers.
  constexpr int resident(bool is_hopper) const {
    return is_hopper && !is_wide() ? 6 : kMaxWarpgroups;
  }
};

inline constexpr WarpgroupShape kShapes[] = {{8, 2}, {32, 1}, {32, 2}, {48, 2}, {64, 2}, {128, 1}};

// A rectangle that a block copies to shared memory in pieces of 2, 4 or 16 bytes.
struct CopyPlan {
  int piece_bytes, lines, lines_at_once;
  SmallDivider pieces;  // of a line
};

// The same as `count` boxes, or none if it cannot be. Each begins `lines` and `vectors` after the
// last, and boxes that lie side by side are panels.
struct BoxPlan {
  int count, height, bytes, lines, vectors;
  bool rounded;  // to TF32, on the way
};

// The part of x that a stage holds, in x's own order: a few taps of a few channels of a few
// windows. Taps that lie farther apart than the windows reach get a segment each.
struct InputPlan {
  CopyPlan copy;
  BoxPlan boxes;
  bool channels_last;
  int channels, taps, windows, segments;
  int pitch, segment_bytes;
  // Warpgroups can read 16-bit elements at any position only with channels last, so others are
  // transposed.
  bool transposed;
  int transposed_pitch, turns;
  SmallDivider octets, runs;
  // With an even stride, a vector is skipped every 2^gap_bits positions, or else all windows would
  // begin in the same banks.
  int gap_bits, tap_positions;
  int channel_bytes, position_bytes, tap_bytes,
      window_bytes;  // from one to the next, as warpgroups read

  JAX_OPS_INLINE int gaps_before(int position) const {
    return (position >> gap_bits) * kVectorBytes;
  }
};

inline constexpr int kNoGaps = 30;

// A block that fills its own stages. The warpgroups share out the block's rows, and 2^slice_bits of
// them share out the steps of the same rows.
//
// Shared memory holds the stages, each with its columns and then x; x once more, if it is
// transposed; the stages' mbarriers; and an fprop's table of columns.
struct BlockPlan {
  device::Grid grid;
  int shape, slice_bits, rows;
  int depth, stage_bytes, columns_bytes, transposed_offset, mbarriers_offset;
  int boxed_bytes;  // of a stage; this and the next depend on the device, and the launch sets them
  bool has_pieces;
  InputPlan input;
  // Sums leave through a stage's memory, 2^chunk_bits columns at a time.
  int chunk_bits, row_pitch, column_pitch, slice_pitch;
  SmallDivider column_tiles, channel_tiles, tap_tiles, window_tiles, groups;
};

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

}  // namespace jax_ops::dense
