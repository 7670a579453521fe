#pragma once

#include "device/span.cuh"
#include "ops/split/table.cuh"

namespace jax_ops::split {

// For narrow parts that are not whole vectors. A tile passes through shared memory, so
// that both sides of the copy can use aligned vectors in global memory.
template <typename Word, int kCapacity>
struct Staged {
  static constexpr int kThreads = split::kThreads, kMinBlocks = 6;
  static constexpr int kVector = kVectorOf<Word>;
  static constexpr int kThreadBits = ceil_log2(kThreads);
  using Vector = Pack<Word, kVector>;

  Plan plan;
  Direction direction;
  Table<kCapacity> table;

  // A rectangle of a global array and its place in the tile.
  struct Piece {
    Word* data;  // null reads as zeros
    int64_t pitch;
    int rows, width;
    Word* tile;
  };

  template <bool kIntoTile>
  JAX_OPS_DEVICE void move(const Piece& piece, unsigned lane, int team) const {
    // A piece as wide as its array is one run, however narrow that is.
    const bool joined = piece.pitch == piece.width;
    const int length = joined ? piece.rows * piece.width : piece.width;
    const unsigned per_run = (length + 2 * kVector - 2) / kVector;
    const unsigned vectors = joined ? per_run : per_run * piece.rows;
    JAX_OPS_ROLLED
    for (unsigned i = lane; i < vectors; i += team) {
      int row = joined ? 0 : i / per_run;
      Word* run = piece.data ? piece.data + row * piece.pitch : nullptr;
      const int at =
          (i - row * per_run) * kVector - reinterpret_cast<uintptr_t>(run) / sizeof(Word) % kVector;
      const int first = most(-at, 0), last = length - at;
      if (last <= 0) continue;
      int column = at + first;
      if (joined) {
        row = unsigned(column) / piece.width;
        column -= row * piece.width;
      }
      Word* cell = piece.tile + row * plan.tile_pitch + column;
      Vector vector{};
      if (kIntoTile && run) vector = Vector::load(run + at, first, last);
      const auto each = [&]<bool kWhole>(std::bool_constant<kWhole>) {
        JAX_OPS_UNROLL
        for (int e = 0; e < kVector; ++e) {
          if (!kWhole && (e < first || e >= last)) continue;
          if constexpr (kIntoTile) {
            *cell = static_cast<Word>(vector.bits(e));
          } else {
            vector.set_bits(e, *cell);
          }
          ++cell;
          if (++column == piece.width) column = 0, cell += plan.tile_pitch - piece.width;
        }
      };
      first == 0 && last >= kVector ? each(std::true_type{}) : each(std::false_type{});
      if constexpr (!kIntoTile) vector.store(run + at, first, last);
    }
  }

  // The same for the whole array, if the tile has spans. A load may bring neighbours along.
  template <bool kIntoTile>
  JAX_OPS_DEVICE void move_spans(const Piece& piece) const {
    const Word* end = piece.data + (piece.rows - 1) * piece.pitch + piece.width;
    JAX_OPS_ROLLED
    for (int i = device::thread_index(); i < piece.rows * plan.row_vectors.divisor();
         i += kThreads) {
      const auto [row, vector] = plan.row_vectors.divide(i);
      Word* run = piece.data + row * piece.pitch;
      const int at = vector * kVector - reinterpret_cast<uintptr_t>(run) / sizeof(Word) % kVector;
      if (at >= piece.width) continue;
      Word* cell = piece.tile + row * plan.tile_pitch + at;
      if (!kIntoTile) {
        Vector::load_shared(cell).store(run + at, -at, piece.width - at);
      } else if (JAX_OPS_LIKELY(run + at + kVector <= end)) {
        device::cp_async<kVectorBytes>(cell, run + at, true);
      } else {
        Vector::load_each(run + at, -at, piece.width - at).store_shared(cell);
      }
    }
  }

  // Moves the tile from or to either the whole array or the parts. Teams share out the parts.
  template <bool kIntoTile>
  JAX_OPS_DEVICE void exchange(bool with_parts) const {
    const auto [down, across] = plan.column_tiles.divide(device::block_index());
    const int64_t top = int64_t{down} * plan.tile_rows, left = int64_t{across} * plan.tile_columns;
    const int64_t right = least(left + plan.tile_columns, plan.width);
    const int rows = least<int64_t>(plan.tile_rows, plan.rows - top);
    Word *corner = reinterpret_cast<Word*>(plan.whole) + top * plan.pitch + left,
         *tile =
             plan.has_spans ? staged_at(device::shared<Word>(), corner) : device::shared<Word>();
    if (!with_parts && plan.has_spans)
      return move_spans<kIntoTile>({corner, plan.pitch, rows, int(right - left), tile});
    const int first = with_parts ? table.part_at(plan, left) : 0;
    const int count = with_parts ? table.part_at(plan, right - 1) - first + 1 : 1;
    // A team gets about four pieces.
    int team_bits = kThreadBits;
    while (team_bits > 2 && (count << team_bits) > 4 * kThreads) --team_bits;
    JAX_OPS_ROLLED
    for (int i = device::thread_index() >> team_bits; i < count; i += kThreads >> team_bits) {
      const auto array = with_parts ? table.entry(plan, first + i)
                                    : typename Table<kCapacity>::Entry{plan.whole, 0, plan.pitch};
      const int64_t begin = most(array.start, left), end = least(array.start + array.width, right);
      Word* data = reinterpret_cast<Word*>(array.data);
      if (data) data += top * array.width + (begin - array.start);
      const Piece piece{data, array.width, rows, static_cast<int>(end - begin),
                        tile + (begin - left)};
      move<kIntoTile>(piece, device::thread_index() & ((1 << team_bits) - 1), 1 << team_bits);
    }
  }

  JAX_OPS_DEVICE void operator()() const {
    exchange<true>(direction == Direction::kJoin);
    await_spans();
    exchange<false>(direction == Direction::kSplit);
  }
};

}  // namespace jax_ops::split
