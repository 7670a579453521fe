#pragma once

#include "ops/conv/depthwise/common/prologue.cuh"
#include "ops/conv/depthwise/sm90_banded/channel.cuh"

namespace jax_ops::depthwise::sm90_banded {

// Between two barriers, a block stores the last tile, multiplies this one and loads the next, which
// takes the last one's place. A result overwrites its windows or, backward, its x.
template <typename T, int kShape, bool kLast, bool kBackward, bool kFused>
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
  using Copier = TileCopier<T, kLast>;
  using Vector = typename Copier::Vector;
  static constexpr int kOwn = Copier::kOwn;
  static_assert(kBandChannels / 2 * kSteps * kBandChunk * 8 * sizeof(float) <= 2 * kStage ||
                !kBackward);

  Convolution conv;
  TilePlan plan;
  ArraysOf<kFused> arrays;

  static JAX_OPS_DEVICE BandedArray<T> array_of(const Block& block, const Signal& signal) {
    if (!signal.data) return {};
    return {signal.at<T>(block.instance, 0, 0, 0),
            int(kLast ? signal.position_stride : signal.batch_stride / signal.length),
            int(signal.length)};
  }

  JAX_OPS_DEVICE void operator()() const {
    const Block block(conv, plan, arrays);
    const int warp = device::from_lane(device::thread_index() / kWarp, 0),
              lane = device::thread_index() & (kWarp - 1);
    const Copier copier{conv, block.channel_tile * kBandChannels, warp, lane};
    const auto channel = [&](int i) {
      return Channel{conv, plan, arrays, block, 2 * warp + i, lane};
    };
    const int channels = conv.channels;
    BandedArray<T> x{const_cast<T*>(arrays.x.template of<T>(block.instance)), channels,
                     int(conv.length)},
        dy{const_cast<T*>(arrays.dy.template of<T>(block.instance)), channels,
           int(conv.out_length)},
        result{static_cast<T*>(kBackward ? arrays.dx : arrays.y) +
                   block.instance * conv.batch * channels * plan.length,
               channels, plan.length},
        gate{}, dgate{};
    bool convolves = !kBackward || arrays.dx;
    const bool has_x = kBackward && (kFused || arrays.sums.of[0].data);
    PrologueOf<T, kFused, false> prologue(conv, arrays, 0, 0);
    if constexpr (kFused) {
      x = array_of(block, arrays.input), gate = array_of(block, arrays.input_gate);
      if (kBackward)
        result = array_of(block, arrays.dinput), dgate = array_of(block, arrays.dinput_gate),
        convolves = arrays.wants_inputs();
    }

    constexpr int kOfX = kBackward ? kOwn : kOwn + 1;
    Vector dys[kOwn + 1], xs[kOfX], gates[kOfX] = {};
    // Backward, a thread keeps its operands of the prologue for when the tile is stored. Forward,
    // the gate waits there, for want of registers.
    const auto kept = [&](const char* stage, int i) {
      char* first = device::shared<char>() + kLayout.bands_offset() + plan.terms * kLayout.table();
      return reinterpret_cast<T*>(first + (stage != device::shared<char>()) * kKeptBytes) +
             (i * kThreads + device::thread_index()) * 8;
    };
    const auto load = [&](int item) {
      const BandedTile tile(plan, item);
      const int first = tile.position - (kBackward ? 0 : plan.lead);
      if (kBackward) copier.load(dys, dy, tile.row, tile.position - plan.lead, kVectors);
      if (!kBackward || has_x) copier.load(xs, x, tile.row, first, kVectors);
      if (!kFused || !gate.data) return;
      if constexpr (kBackward) {
        copier.load(gates, gate, tile.row, first, kVectors);
      } else {
        copier.template each<kOfX>(
            gate, tile.row, first, kVectors, [&](int i, const T* from, bool exists) {
              device::cp_async<kVectorBytes>(kept(device::shared<char>(), i),
                                             exists ? from : gate.data, exists);
            });
        device::cp_async_commit();
      }
    };
    // The prologue's loads and its arithmetic alternate, so L2 is asked a tile earlier.
    const auto prefetch = [&](int item) {
      if (!kFused || !kBackward || item >= plan.items) return;
      const BandedTile tile(plan, item);
      copier.prefetch(dy, tile);
      copier.prefetch(x, tile);
      if (gate.data) copier.prefetch(gate, tile);
    };
    const auto stage = [&](char* to) {
      if (kBackward) copier.stage(dys, to, kPitch, kVectors);
      if (kBackward && !has_x) return;
      if constexpr (kFused) {
        if (!kBackward) device::cp_async_wait(0);
        JAX_OPS_UNROLL
        for (int i = 0; i < kOwn && kBackward; ++i)
          xs[i].store_shared(kept(to, i)), gates[i].store_shared(kept(to, kOwn + i));
        JAX_OPS_UNROLL
        for (int i = 0; i < kOfX; ++i) {
          if (i >= kOwn && copier.vector(i) >= kVectors) break;
          const Vector own = kBackward || !gate.data
                                 ? gates[i]
                                 : Vector::load_shared(kept(device::shared<char>(), i));
          xs[i] = prologue.template apply<8>(xs[i], own, [](int) { return true; });
        }
      }
      copier.stage(xs, to + kResultOffset, kResultPitch, kVectors);
    };
    const auto store = [&](const char* from, int item) {
      if (!convolves) return;
      Vector vectors[kOwn], dgates[kOwn];
      copier.unstage(from + kResultOffset, kResultPitch, vectors);
      if constexpr (kFused && kBackward) {
        JAX_OPS_UNROLL
        for (int i = 0; i < kOwn; ++i) {
          float values[8];
          JAX_OPS_UNROLL
          for (int e = 0; e < 8; ++e) values[e] = vectors[i][e];
          prologue.template pull_back<8>(Vector::load_shared(kept(from, i)),
                                         Vector::load_shared(kept(from, kOwn + i)), values,
                                         [&](const float* own) { dgates[i] = Vector::of(own); });
          vectors[i] = Vector::of(values);
        }
        if (dgate.data) copier.store(dgates, dgate, BandedTile(plan, item));
      }
      copier.store(vectors, result, BandedTile(plan, item));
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
      prefetch(item + 2 * parts);
      device::sync_block();
      if (item >= parts) store(other, item - parts);
      JAX_OPS_UNROLL
      for (int i = 0; i < 2; ++i) {
        if (!channel(i).exists()) continue;
        char *line = own + (2 * warp + i) * kPitch,
             *to = own + kResultOffset + (2 * warp + i) * kResultPitch;
        if constexpr (kBackward)
          channel(i).correlate(line, to, BandedTile(plan, item).position - plan.lead, totals[i]);
        if (convolves) channel(i).convolve(line, to, biases[i]);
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
