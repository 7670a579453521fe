// An fprop's weights as a stage holds them: panels whose reduction index is channels within taps.
#pragma once

#include "ops/conv/dense/common/rounding.cuh"
#include "ops/conv/dense/common/stage.cuh"
#include "ops/conv/dense/multistage/plan.h"

namespace jax_ops::dense::multistage {

// The weight of a column at a stage's reduction index `term`. One group's weights count in 32 bits;
// the index of one that does not exist may wrap around.
struct Weight {
  int index;
  bool exists;

  JAX_OPS_DEVICE Weight(const Fprop& p, const FpropPlan& plan, const Corner& at, Column column,
                        int term) {
    const auto [outer, inner] = plan.terms.divide(plan.unfolded ? at.channel + term : term);
    const int channel = plan.unfolded ? outer : at.channel + inner,
              tap = plan.unfolded ? inner : at.tap + outer;
    index = column.out * uint32_t(p.at.out) + column.phase + channel * uint32_t(p.at.channel) +
            tap * uint32_t(p.at.tap);
    exists =
        column.exists && channel < int(p.channels) && column.is_short <= tap && tap < int(p.taps);
  }

  static JAX_OPS_DEVICE int64_t origin(const Fprop& p, const Corner& at) {
    return at.instance * p.weight.instance_stride + at.group * p.at.group + p.at.origin;
  }
};

// Straight from the weights, for a block that needs too few to pay for packing them.
template <typename T, int N>
JAX_OPS_DEVICE void copy_weights(const Fprop& p, const FpropPlan& plan, const Corner& at,
                                 int first_column, char* to) {
  const T* from = static_cast<const T*>(p.weight.data) + Weight::origin(p, at);
  const auto piece = [&](int column, int term) {
    const Weight weight(p, plan, at, Column(plan.kinds, p.y.channels_last(), first_column, column),
                        term);
    return Piece{to + device::panel_offset(N, column, term * sizeof(T)), from + weight.index,
                 weight.exists};
  };
  if (plan.weights.piece_bytes == kVectorBytes) {
    copy_pieces<kVectorBytes>(plan.weights,
                              [&](int column, int i) { return piece(column, i * kVectorOf<T>); });
  } else if (plan.columns_adjacent) {
    copy_pieces<sizeof(T)>(plan.weights, [&](int term, int column) { return piece(column, term); });
  } else {
    copy_pieces<sizeof(T)>(plan.weights, piece);
  }
}

// Lays out every stage of every tile of columns, one vector a thread, and clears any counters.
template <typename T>
struct PackWeights {
  static constexpr int kThreads = 256, kMinBlocks = 4, kVector = kVectorOf<T>;

  Fprop p;
  FpropPlan plan;
  SmallDivider columns, vectors;
  char* packed;

  JAX_OPS_DEVICE void operator()() const {
    const int index = device::block_index() * kThreads + device::thread_index();
    if (plan.splits.divisor() > 1 && index < plan.items)
      store_value(reinterpret_cast<int*>(packed + plan.packed_bytes) + index, 0);
    if (index >= plan.packed_bytes / kVectorBytes) return;
    const auto [columns_before, vector] = vectors.divide(index);
    const auto [stages_before, column] = columns.divide(columns_before);
    const auto [channel_tiles_before, tap_tile] = plan.tap_tiles.divide(stages_before);
    const auto [column_tiles_before, channel_tile] =
        plan.channel_tiles.divide(channel_tiles_before);
    const auto [groups_before, column_tile] = plan.column_tiles.divide(column_tiles_before);
    const auto [instance, group] = plan.groups.divide(groups_before);
    const Corner at{instance, 0, group, channel_tile * plan.channels, tap_tile * plan.taps, 0};
    const Column mine(plan.kinds, p.y.channels_last(), column_tile * columns.divisor(), column);
    float values[kVector];
    JAX_OPS_UNROLL
    for (int e = 0; e < kVector; ++e) {
      const Weight weight(p, plan, at, mine, vector * kVector + e);
      const float value = load_as<float>(p.weight.data, p.weight.type,
                                         weight.exists ? Weight::origin(p, at) + weight.index : 0);
      values[e] = weight.exists ? device::as_float(as_factor<T>(value)) : 0;
    }
    char* to = packed + stages_before * plan.columns_bytes +
               device::panel_offset(columns.divisor(), column, vector * kVectorBytes);
    Pack<T, kVector>::of(values).store(reinterpret_cast<T*>(to));
  }
};

}  // namespace jax_ops::dense::multistage
