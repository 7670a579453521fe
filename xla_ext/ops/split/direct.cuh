#pragma once

#include "ops/split/table.cuh"

namespace jax_ops::split {

// For parts whose rows are whole vectors. A thread looks up one column's part and copies that
// column's vector in a few rows.
template <int kCapacity>
struct Direct {
  static constexpr int kThreads = split::kThreads, kMinBlocks = 4;
  using Vector = Pack<uint8_t, kVectorBytes>;

  Plan plan;
  Direction direction;
  int column_bits;
  Table<kCapacity> table;

  JAX_OPS_DEVICE void operator()() const {
    const auto [down, across] = plan.column_tiles.divide(device::block_index());
    const int64_t column =
        int64_t{across} * plan.tile_columns + (device::thread_index() & (plan.tile_columns - 1));
    if (column >= plan.width) return;
    const int64_t row = int64_t{down} * plan.tile_rows + (device::thread_index() >> column_bits);
    const int step = kThreads >> column_bits;
    const auto part = table.entry(plan, table.part_at(plan, column));

    struct Side {
      uint8_t* first;
      int64_t step;
    };
    const auto side = [&](char* data, int64_t pitch, int64_t at) {
      return Side{reinterpret_cast<uint8_t*>(data) + (row * pitch + at) * kVectorBytes,
                  step * pitch * kVectorBytes};
    };
    const Side whole = side(plan.whole, plan.pitch, column);
    const Side piece = side(part.data, part.width, column - part.start);
    const bool joins = direction == Direction::kJoin;
    const Side from = joins ? piece : whole, to = joins ? whole : piece;

    Vector vectors[kRowsPerThread] = {};
    JAX_OPS_UNROLL
    for (int i = 0; i < kRowsPerThread; ++i) {
      if (part.data && row + i * step < plan.rows)
        vectors[i] = Vector::load(from.first + i * from.step);
    }
    JAX_OPS_UNROLL
    for (int i = 0; i < kRowsPerThread; ++i) {
      if (row + i * step < plan.rows) vectors[i].store(to.first + i * to.step);
    }
  }
};

}  // namespace jax_ops::split
