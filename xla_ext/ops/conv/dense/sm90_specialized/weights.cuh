// Lays out an fprop's weights, in the workspace or straight in shared memory.
#pragma once

#include "ops/conv/dense/sm90_specialized/producer.cuh"

namespace jax_ops::dense::sm90_specialized {

// Which weights a stage holds. A tile of short phases leaves out the first tap.
struct WeightTile {
  int instance, group, first_column, channel, tap;

  template <int kBytes>
  static JAX_OPS_DEVICE WeightTile of(const Plan& plan, int instance, int group, int first_column,
                                      int stage) {
    const auto [channel_tile, tap_tile] = plan.tap_tiles.divide(stage);
    return {instance, group, first_column,
            channel_tile * plan.x.strips.divisor() * (kVectorBytes / kBytes),
            tap_tile * plan.taps + (first_column >= plan.weights.kinds[1].first)};
  }
};

// A vector of a stage's weights. Adjacent ones are four columns, and then in the weights' own
// order.
struct WeightVector {
  int64_t from;
  int to, elements;

  // `tile_of` takes the number of the stage that vector `index` is in.
  template <int kBytes, typename TileOf>
  static JAX_OPS_DEVICE WeightVector of(const Plan& plan, int index, TileOf tile_of) {
    const WeightPlan& weights = plan.weights;
    const auto [quads_before, term] = weights.terms.divide(index >> 2);
    const auto [stage, quad] = weights.quads.divide(quads_before);
    const auto [strip, own_tap] = weights.taps.divide(term);
    const WeightTile tile = tile_of(stage);
    const int own_column = 4 * quad + (index & 3), strips = plan.x.strips.divisor();
    const Column column(weights.kinds, plan.stores.channels_last, tile.first_column, own_column);
    const int channel = tile.channel + strip * (kVectorBytes / kBytes), tap = tile.tap + own_tap;
    const bool exists = column.exists && tap < plan.all_taps && strip < strips;
    const int place = strip < strips ? own_tap * strips + strip : term;
    const int64_t instance = tile.instance * weights.source.instance_stride;
    // For a weight that does not exist, this may wrap around.
    const int within_instance = weights.origin + tile.group * weights.group_stride +
                                column.out * uint32_t(weights.out_stride) + column.phase +
                                channel * uint32_t(weights.channel_stride) +
                                tap * uint32_t(weights.tap_stride);
    return {
        instance + within_instance,
        stage * weights.bytes +
            (place * 4 * weights.quads.divisor() + plan.stores.place_of(own_column)) * kVectorBytes,
        exists ? plan.x.channels - channel : 0};
  }

  // For weights of x's type.
  template <int kBytes>
  JAX_OPS_DEVICE void read(const WeightPlan& weights,
                           uint32_t (&values)[kVectorBytes / kBytes]) const {
    const char* first = static_cast<const char*>(weights.source.data) + from * kBytes;
    JAX_OPS_UNROLL
    for (int e = 0; e < kVectorBytes / kBytes; ++e) {
      values[e] = 0;
      device::read_if<kBytes>(e < elements, first + int64_t{weights.channel_stride} * kBytes * e,
                              values + e);
    }
  }
};

template <int kBytes>
JAX_OPS_DEVICE void write_weights(void* to, uint32_t (&values)[kVectorBytes / kBytes]) {
  JAX_OPS_UNROLL
  for (int e = 0; e < 4 && kBytes == 4; ++e) values[e] = device::round_tf32(values[e]);
  write_elements<kBytes>(to, values);
}

// The consumers do this for a block's `stages`, while they wait for the first of x.
template <int kBytes, typename TileOf>
JAX_OPS_DEVICE void gather_weights(const Plan& plan, int stages, TileOf tile_of) {
  const int threads = plan.consumers * kWarpgroupThreads,
            count = 4 * stages * plan.weights.quads.divisor() * plan.weights.terms.divisor();
  int first = 0;
  const auto run = [&]<int kBatch>(std::integral_constant<int, kBatch>) {
    uint32_t values[kBatch][kVectorBytes / kBytes];
    int places[kBatch];
    JAX_OPS_UNROLL
    for (int i = 0; i < kBatch; ++i, first += threads) {
      const int index = least(first + device::thread_index(), count);
      auto vector = WeightVector::of<kBytes>(plan, index, tile_of);
      if (index == count) vector.elements = 0, vector.to = -1;
      vector.template read<kBytes>(plan.weights, values[i]);
      places[i] = vector.to;
    }
    JAX_OPS_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (places[i] >= 0)
        write_weights<kBytes>(device::shared<char>() + plan.weights_offset + places[i], values[i]);
    }
  };
  JAX_OPS_ROLLED
  while (first + threads < count) run(std::integral_constant<int, 3>{});
  if (first < count) run(std::integral_constant<int, 1>{});
}

// Lays out every stage of every tile of columns, one vector a thread.
template <int kBytes>
struct PackWeights {
  static constexpr int kThreads = 256, kMinBlocks = 4, kVector = kVectorBytes / kBytes;

  Plan plan;
  SmallDivider stages;
  int count;
  char* packed;

  JAX_OPS_DEVICE void operator()() const {
    const int index = device::block_index() * kThreads + device::thread_index();
    if (index >= count) return;
    const auto vector = WeightVector::of<kBytes>(plan, index, [&](int all_before) {
      const auto [column_tiles_before, stage] = stages.divide(all_before);
      const auto [groups_before, column_tile] = plan.column_tiles.divide(column_tiles_before);
      const auto [instance, group] = plan.groups.divide(groups_before);
      return WeightTile::of<kBytes>(plan, instance, group,
                                    column_tile * 4 * plan.weights.quads.divisor(), stage);
    });
    const Operand& source = plan.weights.source;
    uint32_t values[kVector];
    if (JAX_OPS_LIKELY(source.type == plan.type)) {
      vector.template read<kBytes>(plan.weights, values);
    } else {
      JAX_OPS_UNROLL
      for (int e = 0; e < kVector; ++e) {
        const bool exists = e < vector.elements;
        const float value = load_as<float>(
            source.data, source.type, exists ? vector.from + e * plan.weights.channel_stride : 0);
        visit_element<kBytes>(plan.type, [&]<typename T>(T) {
          values[e] = exists ? Pack<T, 1>::of(&value).bits(0) : 0;
        });
      }
    }
    write_weights<kBytes>(packed + vector.to, values);
  }
};

}  // namespace jax_ops::dense::sm90_specialized
