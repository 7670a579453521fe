#include "ops/split/plan.h"

#include <algorithm>
#include <numeric>

namespace jax_ops::split {
namespace {

constexpr int64_t kWideLanes = 256;
constexpr int64_t kNarrowLanes = 16;
constexpr int64_t kTileBytes = 16384;
// A larger tile spends less on finding its parts, if there are still enough to fill the GPU.
constexpr int64_t kLargeTileBytes = 32768, kBusyBlocks = 4;  // of a multiprocessor
// A tile's rows are as long as leaves each part a run of so many bytes, within these bounds.
constexpr int64_t kPartRunBytes = 256, kShortTileRowBytes = 256, kLongTileRowBytes = 1024;
// From this length on, they are staged vector by vector. Shorter ones hold so few parts that a
// warp's lanes would meet in the same banks.
constexpr int64_t kSpanBytes = 256;
// Parts of this mean width keep a warp busy, and need no shared memory.
constexpr int64_t kShiftedPartBytes = 512;

// Narrow parts get a taller tile, since only their next rows are adjacent in memory.
void tile_direct(Plan& plan, int64_t usual_width) {
  const int64_t across = clamped(ceil_pow2(usual_width), kNarrowLanes, kWideLanes);
  const int64_t down = ceil_pow2(ceil_div(plan.rows, kRowsPerThread));
  plan.tile_columns = least(most(across, kThreads / down), ceil_pow2(plan.width));
  plan.tile_rows = kThreads / plan.tile_columns * kRowsPerThread;
}

void tile_staged(Plan& plan, int64_t usual_width, int multiprocessors) {
  const bool large =
      plan.rows * plan.width * plan.word_bytes >= kBusyBlocks * multiprocessors * kLargeTileBytes;
  const int64_t words = (large ? kLargeTileBytes : kTileBytes) / plan.word_bytes;
  const int64_t row_bytes =
      clamped(words * plan.word_bytes / kPartRunBytes * usual_width * plan.word_bytes,
              kShortTileRowBytes, kLongTileRowBytes);
  const int64_t across =
      std::max({least(4 * usual_width, words), row_bytes / plan.word_bytes, words / plan.rows});
  // A part that two tiles share is copied row by row.
  const int64_t unit = plan.even ? usual_width : 1, units = plan.width / unit;
  plan.tile_columns = unit * ceil_div(units, ceil_div(units, across / unit));
  plan.tile_rows = least(words / plan.tile_columns, plan.rows);
  // Each part's share of a tile then begins and ends with a vector.
  const int vector = kVectorBytes / plan.word_bytes;
  if (plan.tile_rows >= 3 * vector && plan.tile_rows < plan.rows)
    plan.tile_rows -= plan.tile_rows % vector;
  // An odd number of words or vectors spreads a column over the banks.
  plan.tile_pitch = plan.tile_columns | 1;
  plan.has_spans = plan.tile_columns * plan.word_bytes >= kSpanBytes;
  if (plan.has_spans) {
    plan.row_vectors = SmallDivider(ceil_div(plan.tile_columns + vector - 1, vector));
    plan.tile_pitch = (plan.row_vectors.divisor() | 1) * vector + plan.pitch % vector;
  }
  plan.grid.shared_bytes = (plan.tile_rows * plan.tile_pitch + vector) * plan.word_bytes;
}

void tile_shifted(Plan& plan) {
  const int64_t words = kShiftedVectors * kWarp * kVectorBytes / plan.word_bytes;
  plan.tile_columns = ceil_div(plan.width, ceil_div(plan.width, words));
  plan.pieces = Divider(ceil_div(plan.width, plan.tile_columns));
  plan.grid.blocks = ceil_div(plan.rows * plan.pieces.divisor(), kThreads / kWarp);
}

}  // namespace

Plan make_plan(char* whole, int64_t rows, int64_t row_bytes, std::span<const Part> parts,
               device::Gpu gpu) {
  int64_t word = std::gcd<int64_t>(kVectorBytes, reinterpret_cast<uintptr_t>(whole) % kVectorBytes);
  word = std::gcd(word, row_bytes);
  int64_t bytes = 0;
  Plan plan{};
  plan.even = true;
  for (const Part& part : parts) {
    word = std::gcd(word, part.row_bytes);
    bytes += part.row_bytes;
    plan.even &= part.row_bytes == parts[0].row_bytes;
  }
  plan.word_bytes = word;
  plan.whole = whole;
  plan.rows = rows;
  plan.pitch = row_bytes / word;
  plan.width = bytes / word;
  plan.part_width = Divider(parts[0].row_bytes / word);
  plan.grid.threads = kThreads;
  plan.variant = word == kVectorBytes                             ? Variant::kDirect
                 : bytes / std::ssize(parts) >= kShiftedPartBytes ? Variant::kShifted
                                                                  : Variant::kStaged;
  if (plan.variant == Variant::kShifted) {
    tile_shifted(plan);
    return plan;
  }
  const int64_t usual_width = plan.width / parts.size();
  if (plan.variant == Variant::kDirect) {
    tile_direct(plan, usual_width);
  } else {
    tile_staged(plan, usual_width, gpu.multiprocessors);
  }
  const int64_t column_tiles = ceil_div(plan.width, plan.tile_columns);
  plan.column_tiles = SmallDivider(least<int64_t>(column_tiles, INT32_MAX));
  plan.grid.blocks = column_tiles * ceil_div(rows, plan.tile_rows);
  return plan;
}

}  // namespace jax_ops::split
