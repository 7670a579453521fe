// The whole array is rows of bytes, and each part is a range of its columns.
#pragma once

#include <span>

#include "base/integer.h"
#include "device/runtime.h"

namespace jax_ops::split {

inline constexpr int kThreads = 256;
inline constexpr int kRowsPerThread = 4;
inline constexpr int kShiftedVectors = 4;  // of a thread

// A launch carries its table of parts by value, in its kernel's parameters. The small table keeps
// ordinary launches cheap, and is the only one that a driver of CUDA 12.0 has room for.
inline constexpr int kFewParts = 64, kManyParts = 2048;

enum class Variant { kDirect, kShifted, kStaged };

enum class Direction { kSplit, kJoin };

// A null part joins as zeros.
struct Part {
  char* data;
  int64_t row_bytes;
};

// One launch: some adjacent, non-empty parts. Widths are in words.
struct Plan {
  device::Grid grid;
  Variant variant;
  int word_bytes;  // the widest that divides every part's rows
  char* whole;     // at the first part's column
  int64_t rows, pitch, width;
  bool even;
  Divider part_width;  // if even
  int tile_rows, tile_columns;
  SmallDivider column_tiles;
  Divider pieces;  // shifted only: the tiles of a row, which may number over 2^31
  int tile_pitch;  // in shared memory
  // Whether each row of a tile is aligned there as in the whole array, and the vectors it can
  // touch.
  bool has_spans;
  SmallDivider row_vectors;
};

Plan make_plan(char* whole, int64_t rows, int64_t row_bytes, std::span<const Part> parts,
               device::Gpu);

void launch(device::Stream stream, Direction direction, const Plan& plan,
            std::span<const Part> parts);

}  // namespace jax_ops::split
