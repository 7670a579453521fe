// Which channels a block has, and where their parameters and those gradients lie.
#pragma once

#include "ops/conv/depthwise/common/plan.h"
#include "ops/conv/epilogue.cuh"
#include "ops/reduce/team.cuh"

namespace jax_ops::depthwise {

struct Block {
  const Convolution& conv;
  const Arrays& arrays;
  int instance, part, channel_tile;

  JAX_OPS_DEVICE Block(const Convolution& conv, const BlockPlan& plan, const Arrays& arrays)
      : conv(conv), arrays(arrays) {
    const auto [tiles_before, tile] = plan.channel_tiles.divide(device::block_index());
    const auto [own_instance, own_part] = plan.blocks_per_tile.divide(tiles_before);
    instance = own_instance, part = own_part, channel_tile = tile;
  }

  // `index` counts on from the out's first tap.
  JAX_OPS_DEVICE float weight(int out, int index) const {
    const Operand& w = arrays.weight;
    return load_as<float>(w.data, w.type,
                          instance * w.instance_stride + int64_t{out} * int(conv.width) + index);
  }

  // Likewise, or from the out's bias. Does nothing if that gradient is not wanted.
  JAX_OPS_DEVICE void store_gradient(bool is_bias, int out, int index, float total) const {
    const reduce::Sums& sums = arrays.sums.of[is_bias];
    const int64_t first = (instance * conv.out_channels + out) * (is_bias ? 1 : conv.width);
    if (sums.data) reduce::store_sum(sums, part, first + index, total);
  }
};

// With channels first, a block that has a single channel and keeps its weights in `Places`.
template <typename T, int kPlaces>
struct ChannelBlock : Block {
  const Places& places;
  float weights[kPlaces], bias;

  template <typename Plan>
  JAX_OPS_DEVICE ChannelBlock(const Convolution& conv, const Plan& plan, const Arrays& arrays)
      : Block(conv, plan, arrays), places(plan.places) {}

  // The channel's first row in an array.
  JAX_OPS_DEVICE const T* operand(const Operand& array, int64_t length) const {
    return device::keep(array.of<T>(instance) + channel_tile * length);
  }

  JAX_OPS_DEVICE T* result(void* data, int64_t length) const {
    return device::keep(static_cast<T*>(data) +
                        (instance * conv.batch * conv.channels + channel_tile) * length);
  }

  // From there to another row.
  JAX_OPS_DEVICE int64_t row_offset(int row, int64_t length) const {
    return uint32_t(row) * uint64_t(conv.channels * length);
  }

  // Each lane fetches one weight, and then tells the others.
  JAX_OPS_DEVICE void load_parameters() {
    bias = load_bias<float>(arrays.epilogue, instance, channel_tile);
    JAX_OPS_UNROLL
    for (int base = 0; base < kPlaces; base += kWarp) {
      const float mine = weight(channel_tile, places.tap_at(base + device::thread_index() % kWarp));
      JAX_OPS_UNROLL
      for (int i = 0; i < least(kWarp + 0, kPlaces - base); ++i)
        weights[base + i] = device::from_lane(mine, i);
    }
  }

  // Adds up the threads' totals, of which the last is the bias's, with a copy for each warp in
  // shared memory.
  JAX_OPS_DEVICE void store_gradients(const float (&totals)[kPlaces + 1]) const {
    if (!arrays.sums.of[0].data && !arrays.sums.of[1].data) return;
    const unsigned me = device::thread_index(), threads = device::thread_count();
    float* staged = device::shared<float>();
    JAX_OPS_UNROLL
    for (int place = 0; place <= kPlaces; ++place) {
      const float total = reduce::sum_lanes(totals[place]);
      if (me % kWarp == 0) staged[me / kWarp * (kPlaces + 1) + place] = total;
    }
    device::sync_block();
    JAX_OPS_ROLLED
    for (int place = me; place <= kPlaces; place += threads) {
      const bool is_bias = place == kPlaces;
      if (!is_bias && !places.in_use(place)) continue;
      float total = 0;
      JAX_OPS_ROLLED
      for (int warp = 0; warp < int(threads / kWarp); ++warp)
        total += staged[warp * (kPlaces + 1) + place];
      store_gradient(is_bias, channel_tile, is_bias ? 0 : places.tap_at(place), total);
    }
  }
};

}  // namespace jax_ops::depthwise
