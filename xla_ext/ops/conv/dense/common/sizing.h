// Sizes the parts of plans that several families have.
#pragma once

#include <bit>
#include <cstdlib>
#include <numeric>

#include "ops/conv/dense/common/plan.h"

namespace jax_ops::dense {

// Tiles, positions within one, and the weights of a group are counted in 32 bits.
inline constexpr int64_t kMaxCount = INT32_MAX / 4;
inline constexpr int kStageAlignment = 8 * device::kPanelLineBytes, kMbarrierBytes = 64;
inline constexpr int kBoxAlignment = 128;

inline bool suits_tensor_cores(const Windows& w) {
  const bool rounds = w.element_bytes == 2 || (w.type == Type::kF32 && !w.exact);
  return rounds && w.x.length > 0 && w.channels * w.taps > 0 &&
         w.outs * w.channels * w.taps <= kMaxCount &&
         w.groups * most(w.channels, w.outs) <= kMaxCount;
}

// Returns how many tiles of `columns` the two kinds take.
inline int plan_columns(ColumnKind (&kinds)[2], const Fprop& p, int columns) {
  const int64_t phases[] = {p.phases - p.short_phases, p.short_phases};
  int first = 0;
  for (int i = 0; i < 2; ++i) {
    kinds[i] = {first, int(first + p.outs * phases[i]), int(i * phases[0]),
                SmallDivider(p.y.channels_last() ? p.outs : phases[i])};
    first = round_up(kinds[i].end, columns);
  }
  return first / columns;
}

// The size, a multiple of `unit` and at most `limit`, that cuts `extent` into the fewest even
// tiles.
inline int64_t balanced(int64_t extent, int64_t limit, int64_t unit = 1) {
  return round_up(ceil_div(extent, ceil_div(extent, most(limit / unit * unit, unit))), unit);
}

// The largest n in [0, limit] that `fits`, which holds for all below it too.
template <typename Fits>
int64_t largest(int64_t limit, Fits fits) {
  int64_t low = 0;
  for (int64_t high = limit + 1; high - low > 1;) {
    const int64_t middle = (low + high) / 2;
    (fits(middle) ? low : high) = middle;
  }
  return low;
}

// The widest copy that keeps its alignment across steps of `elements`.
inline int piece_bytes(int64_t elements, int element_bytes) {
  const int bytes = std::gcd<int64_t>(elements * element_bytes, kVectorBytes);
  return bytes == 8 ? 4 : bytes;
}

inline int piece_bytes(const Signal& signal, int64_t channels, int element_bytes) {
  return piece_bytes(signal.channels_last() ? channels : signal.length, element_bytes);
}

inline CopyPlan plan_copy(int piece_bytes, int lines, int pieces, int threads) {
  return {piece_bytes, lines, most(threads / pieces, 1), SmallDivider(pieces)};
}

// Lines of a signal that are aligned to only two bytes are copied as shifted vectors.
inline CopyPlan plan_rectangle(int piece_bytes, int lines, int line_bytes, int threads) {
  const int unit = piece_bytes == 2 ? kVectorBytes : piece_bytes;
  return plan_copy(piece_bytes, lines, ceil_div(line_bytes, unit), threads);
}

inline BoxPlan panel_boxes(int lines, int line_bytes) {
  constexpr int kLine = device::kPanelLineBytes;
  return {int(ceil_div(line_bytes, kLine)), lines, lines * kLine, 0, kLine / kVectorBytes};
}

// Boxes are addressed in 32 bits.
inline bool suits_boxes(const Windows& w) {
  const int64_t farthest = w.count * w.stride + w.taps * w.dilation + std::abs(w.pad) + w.x.length;
  return farthest <= kMaxCount && w.instances * w.batch <= kMaxCount;
}

// An odd multiple of `unit`: lines that far apart begin in different banks.
inline int64_t odd_pitch(int64_t bytes, int unit) { return (ceil_div(bytes, unit) | 1) * unit; }

// The measures of an InputPlan, before it is known to fit.
struct InputSize {
  int64_t channels, taps, windows, piece, segments, span, lines, line_bytes, pitch;
  int64_t boxes = 1, box_lines, transposed_pitch = 0;
  int gap_bits = kNoGaps;

  // `spread` is for lanes that read eight adjacent words of four lines, not four of eight.
  InputSize(const Windows& w, int64_t channels, int64_t taps, int64_t windows, bool spread)
      : channels(channels),
        taps(taps),
        windows(windows),
        piece(piece_bytes(w.x, w.channels, w.element_bytes)),
        span((windows - 1) * w.stride + 1) {
    segments = w.dilation > span ? taps : 1;
    if (segments == 1) span += (taps - 1) * w.dilation;
    if (w.x.channels_last()) {
      lines = span, line_bytes = channels * w.element_bytes;
      boxes = ceil_div(lines, device::Boxes::kMaxLines),
      box_lines = round_up(ceil_div(lines, boxes), 8);
    } else {
      if (segments > 1) piece = least<int64_t>(piece, piece_bytes(w.dilation, w.element_bytes));
      // The line begins at the piece that holds its first position.
      line_bytes = round_up((span - 1) * w.element_bytes + piece, piece),
      span = line_bytes / w.element_bytes;
      box_lines = lines = channels;
      if (w.element_bytes == 2 && channels % 8 == 0)
        span = round_up(span, 32), transposed_pitch = odd_pitch(2 * channels, 16);
    }
    if (transposed_pitch && w.stride % 2 == 0) gap_bits = std::countr_zero<uint64_t>(w.stride);
    pitch = odd_pitch(transposed_pitch ? 2 * span : line_bytes, spread ? 32 : 16);
  }

  // In floating point, since a wild stride would overflow.
  double bytes() const { return segments * (1.0 * boxes * box_lines * pitch + 128); }
  double transposed_bytes() const {
    return 1.0 * segments * span * transposed_pitch + (segments * span >> gap_bits) * kVectorBytes;
  }

  // Whether boxes can copy it, if the array is aligned.
  bool fits_boxes() const {
    return pitch <= device::Boxes::kMaxLineBytes && box_lines <= device::Boxes::kMaxLines;
  }
  bool spoils_boxes() const { return piece == kVectorBytes && !fits_boxes(); }

  InputPlan plan(const Windows& w, int threads) const {
    InputPlan plan{plan_rectangle(piece, lines, line_bytes, threads)};
    if (piece == kVectorBytes && fits_boxes() && suits_boxes(w))
      plan.boxes = {int(boxes), int(box_lines), int(box_lines * pitch), int(box_lines), 0};
    plan.channels_last = w.x.channels_last(), plan.transposed = transposed_pitch;
    plan.channels = channels, plan.taps = taps, plan.windows = windows, plan.segments = segments;
    plan.pitch = pitch, plan.segment_bytes = round_up(boxes * box_lines * pitch, 128);
    plan.transposed_pitch = transposed_pitch, plan.turns = segments * span / 32 * (channels / 8);
    plan.octets = SmallDivider(channels / 8), plan.runs = SmallDivider(span / 32);
    plan.position_bytes = plan.transposed      ? transposed_pitch
                          : plan.channels_last ? pitch
                                               : w.element_bytes;
    plan.channel_bytes = plan.transposed || plan.channels_last ? w.element_bytes : pitch;
    plan.tap_bytes = segments == 1 && taps > 1 ? w.dilation * plan.position_bytes
                     : plan.transposed         ? span * transposed_pitch
                                               : plan.segment_bytes;
    plan.gap_bits = gap_bits, plan.tap_positions = plan.tap_bytes / plan.position_bytes;
    plan.window_bytes =
        windows == 1 ? 0 : w.stride * plan.position_bytes + plan.gaps_before(w.stride);
    return plan;
  }
};

// A GPU with little shared memory gives it all to one block.
inline int64_t block_bytes(int blocks, int shared_bytes) {
  constexpr int kReserved = 1024;
  return (shared_bytes + kReserved) / (shared_bytes > device::kLeastSharedBytes ? blocks : 1) -
         kReserved - kMbarrierBytes;
}

// The size of panels that hold `lines` of `bytes`.
inline int64_t panel_bytes(int64_t lines, int64_t bytes) {
  return lines * round_up(bytes, device::kPanelLineBytes);
}

inline bool stages_fit(const InputSize& input, int64_t columns_bytes, int buffers, int64_t memory) {
  return buffers * (input.bytes() + columns_bytes + kStageAlignment) + input.transposed_bytes() <=
         memory;
}

// Lays out shared memory, with the widest chunk of sums that a stage can grow to hold.
inline bool plan_memory(BlockPlan& plan, const InputSize& input, bool columns_first, int buffers,
                        int64_t memory) {
  const int transposed = input.transposed_bytes();
  const int filled = plan.columns_bytes + plan.input.segments * plan.input.segment_bytes;
  for (plan.chunk_bits = ceil_log2(kShapes[plan.shape].columns); plan.chunk_bits >= 3;
       --plan.chunk_bits) {
    const int columns = 1 << plan.chunk_bits;
    plan.row_pitch = columns_first ? columns | 8 : 1;
    plan.column_pitch = columns_first ? 1 : plan.rows + 4;
    plan.slice_pitch = columns_first ? plan.rows * plan.row_pitch : columns * plan.column_pitch;
    plan.stage_bytes = round_up(
        most(filled, (plan.slice_pitch << plan.slice_bits) * int{sizeof(float)}), kStageAlignment);
    plan.transposed_offset = buffers * plan.stage_bytes,
    plan.mbarriers_offset = plan.transposed_offset + transposed;
    plan.grid.shared_bytes = plan.mbarriers_offset + kMbarrierBytes;
    if (plan.mbarriers_offset <= memory) return true;
  }
  return false;
}

}  // namespace jax_ops::dense
