#pragma once

#include "ops/conv/depthwise/sm90_banded/channel.cuh"

namespace jax_ops::depthwise::sm90_banded {

// Between two barriers, a block stores the last tile, multiplies this one and loads the next, which
// takes the last one's place. A result overwrites its windows or, backward, its x.
template <typename T, int kShape, bool kLast, bool kBackward>
struct Kernel {
  static constexpr bool kNeedsHopper = true;
  static constexpr int kThreads = kBandThreads, kMinBlocks = kBackward ? 1 : 2,
                       kSteps = kBandSteps[kShape];
  static constexpr BandLayout kLayout{kSteps, kBackward};
  static constexpr int kStage = kLayout.stage(), kPitch = kLayout.window_pitch(),
                       kResultOffset = kBackward ? kLayout.x_offset() : 0,
                       kResultPitch = kBackward ? kLayout.x_pitch() : kPitch;
  static constexpr int kVectors = (kBandPositions + (kSteps - 1) * kBandChunk) / 8;
  using Channel = BandedChannel<T, kSteps, kBackward>;
  using Copier = TileCopier<kLast>;
  static_assert(kBandChannels / 2 * kSteps * kBandChunk * 8 * sizeof(float) <= 2 * kStage ||
                !kBackward);

  Convolution conv;
  Plan plan;
  Arrays arrays;

  JAX_OPS_DEVICE void operator()() const {
    const Block block(conv, plan, arrays);
    const int warp = device::from_lane(device::thread_index() / kWarp, 0),
              lane = device::thread_index() & (kWarp - 1);
    const Copier copier{conv, block.channel_tile * kBandChannels, warp, lane};
    const auto channel = [&](int i) {
      return Channel{conv, plan, arrays, block, 2 * warp + i, lane};
    };
    const uint16_t *x = arrays.x.of<uint16_t>(block.instance),
                   *source = kBackward ? arrays.dy.of<uint16_t>(block.instance) : x;
    uint16_t* array = static_cast<uint16_t*>(kBackward ? arrays.dx : arrays.y);
    const bool convolves = !kBackward || array, has_x = kBackward && arrays.sums.of[0].data;
    array += block.instance * conv.batch * conv.channels * plan.length;

    typename Copier::Vector windows[Copier::kOwn + 1], inputs[Copier::kOwn];
    const auto load = [&](int item) {
      const BandedTile tile(plan, item);
      copier.load(windows, source, tile.row, tile.position - plan.lead, plan.source_length,
                  kVectors);
      if (has_x) copier.load(inputs, x, tile.row, tile.position, plan.length, 0);
    };
    const auto stage = [&](char* to) {
      copier.stage(windows, to, kPitch, kVectors);
      if (has_x) copier.stage(inputs, to + kResultOffset, kResultPitch, 0);
    };
    const auto store = [&](const char* from, int item) {
      if (convolves)
        copier.store(from + kResultOffset, kResultPitch, array, BandedTile(plan, item),
                     plan.length);
    };

    const int parts = plan.parts;
    int item = block.part, now = 0;
    load(item);
    const float biases[] = {channel(0).bias(), channel(1).bias()};
    channel(0).prepare(), channel(1).prepare();
    stage(device::shared<char>());
    typename Channel::Totals totals[2];
    JAX_OPS_ROLLED
    for (; item < plan.items; item += parts, now = kStage - now) {
      char *own = device::shared<char>() + now, *other = device::shared<char>() + kStage - now;
      const bool goes_on = item + parts < plan.items;
      if (goes_on) load(item + parts);
      device::sync_block();
      if (item >= parts) store(other, item - parts);
      JAX_OPS_UNROLL
      for (int i = 0; i < 2; ++i) {
        if (!channel(i).exists()) continue;
        char *line = own + (2 * warp + i) * kPitch,
             *result = own + kResultOffset + (2 * warp + i) * kResultPitch;
        if constexpr (kBackward)
          channel(i).correlate(line, result, BandedTile(plan, item).position - plan.lead,
                               totals[i]);
        if (convolves) channel(i).convolve(line, result, biases[i]);
      }
      device::sync_warp();
      if (goes_on) stage(other);
    }
    device::sync_block();
    store(device::shared<char>() + kStage - now, item - parts);
    if constexpr (kBackward) {
      device::sync_block();
      JAX_OPS_UNROLL
      for (int i = 0; i < 2; ++i)
        channel(i).store_totals(totals[i],
                                device::shared<float>() + warp * kSteps * kBandChunk * 8);
    }
  }
};

}  // namespace jax_ops::depthwise::sm90_banded
