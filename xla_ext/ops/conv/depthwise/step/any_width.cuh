#pragma once

#include "ops/conv/depthwise/common/prologue.cuh"
#include "ops/conv/depthwise/step/plan.h"
#include "ops/conv/depthwise/step/row.cuh"
#include "ops/conv/epilogue.cuh"

namespace jax_ops::depthwise::step {

// One step of decoding. A thread passes once over one channel's state and new input, in a few batch
// rows, and writes the outputs and the state moved on by one position.
template <typename T, bool kFused>
struct AnyWidthKernel {
  static constexpr int kThreads = kBlockThreads, kMinBlocks = sizeof(T) == 8 ? 2 : 4 - kFused,
                       kBatch = 4;
  using Acc = Accumulator<T>;

  Convolution conv;
  SmallDivider channel_tiles, row_tiles, dilation;
  bool staged;  // the next state passes through shared memory
  States states;
  ArraysOf<kFused> arrays;

  // With channels first the block's states are one run in each row, which leaves as whole vectors.
  JAX_OPS_DEVICE void store_staged(T* next, int count, Row own) const {
    using Vector = Pack<T, kVectorOf<T>>;
    const int kept = conv.pad, pitch = int(conv.channels) * kept, sharers = kThreads / kRows,
              row = device::thread_index() / sharers;
    device::sync_block();
    JAX_OPS_ROLLED
    for (int i = device::thread_index() % sharers * kVectorOf<T>; i < count * kept && own.has_slot;
         i += sharers * kVectorOf<T>) {
      Vector::load_shared(device::shared<T>() + row * kThreads * kept + i)
          .store(next + own.slot * pitch + i);
    }
  }

  JAX_OPS_DEVICE void operator()() const {
    const auto [tiles_before, channel_tile] = channel_tiles.divide(device::block_index());
    const auto [instance, row_tile] = row_tiles.divide(tiles_before);
    const int channels = conv.channels, kept = conv.pad, first_channel = channel_tile * kThreads;
    // Threads past the last channel repeat it, and store nothing.
    const bool live = first_channel + device::thread_index() < channels;
    const int channel = live ? first_channel + device::thread_index() : channels - 1;
    const int64_t row = int64_t{row_tile} * kRows, rows_before = instance * conv.batch + row;
    const int rows = least<int64_t>(conv.batch - row, kRows), pitch = channels * kept;
    const int step = conv.channels_last ? channels : 1,
              lane = conv.channels_last ? channel : channel * kept;
    const T* state = arrays.state.template of<T>(instance) + lane;
    const T* x = arrays.x.template of<T>(instance) + row * channels + channel;
    T* next = static_cast<T*>(states.next_state) + instance * states.slots * pitch;
    const auto row_at = [&](int r) { return Row::at(states, instance, row + r, r < rows); };
    Row own[kRows];
    JAX_OPS_UNROLL
    for (int r = 0; r < kRows; ++r) own[r] = row_at(r);
    const int64_t first_weight =
        instance * arrays.weight.instance_stride + channel * int(conv.width);

    const auto column = [&](const Signal& signal) {
      Packs<T, 1, kRows> packs{};
      JAX_OPS_UNROLL
      for (int r = 0; r < kRows; ++r)
        packs.of[r].load_if(signal.data && r < rows, signal.at<T>(instance, row + r, channel, 0));
      return packs;
    };
    SourceValues<Packs<T, 1, kRows>> sources;
    Pack<T, kRows> newest;
    if constexpr (kFused) {
      sources = {column(arrays.gate), column(arrays.residual)};
      const auto input = column(arrays.input), gate = column(arrays.input_gate);
      newest = Prologue<T, 1>(conv, arrays, instance, channel)
                   .template apply<kRows>(input, gate, [](int) { return true; });
    }

    const Acc bias = load_bias<Acc>(arrays.epilogue, instance, channel);
    Acc sums[kRows];
    JAX_OPS_ROLLED
    for (int first = 0; first <= kept; first += kBatch) {
      Pack<T, 1> inputs[kBatch][kRows] = {};
      Acc weights[kBatch];
      JAX_OPS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        JAX_OPS_UNROLL
        for (int r = 0; r < kRows; ++r) {
          if (first + i < kept) {
            inputs[i][r].load_if(own[r].has_history(),
                                 state + own[r].slot * pitch + (first + i) * step);
          } else if constexpr (kFused) {
            inputs[i][r].set_bits(0, newest.bits(r));
          } else {
            inputs[i][r].load_if(r < rows, x + r * int64_t{channels});
          }
        }
      }
      JAX_OPS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int tap = dilation.quotient(least(first + i, kept));
        weights[i] = load_as<Acc>(arrays.weight.data, arrays.weight.type, first_weight + tap);
      }
      JAX_OPS_UNROLL
      for (int r = 0; r < kRows && first == 0; ++r) sums[r] = bias;
      JAX_OPS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int position = first + i;
        if (position > kept) break;
        const bool is_tap = dilation.divide(position).remainder == 0;
        JAX_OPS_UNROLL
        for (int r = 0; r < kRows && is_tap; ++r) {
          if (own[r].continues || position == kept) sums[r] += weights[i] * inputs[i][r][0];
        }
        if (position == 0) continue;
        if (staged) {
          T* to = device::shared<T>() + device::thread_index() * kept + position - 1;
          JAX_OPS_UNROLL
          for (int r = 0; r < kRows; ++r, to += kThreads * kept) inputs[i][r].store_shared(to);
        } else {
          T* to = next + lane + (position - 1) * step;
          JAX_OPS_UNROLL
          for (int r = 0; r < kRows; ++r)
            inputs[i][r].store_if(live && own[r].has_slot, to + own[r].slot * pitch);
        }
      }
    }
    if (staged)
      store_staged(next + first_channel * kept, least(channels - first_channel, kThreads + 0),
                   row_at(device::thread_index() / (kThreads / kRows)));
    const auto store_rows = [&](int64_t offset, int64_t pitch) {
      return from_registers<T, 1>([=](T* y, auto visit) {
        y += offset;
        JAX_OPS_UNROLL
        for (int r = 0; r < kRows; ++r, y += pitch) visit(r, live && r < rows, y);
      });
    };
    if constexpr (kFused) {
      const Signal& y = arrays.part_of(channel);
      finish<kRows>(arrays.epilogue, arrays.sources(), sources, sums,
                    store_rows(y.offset(instance, row, channel, 0), y.batch_stride), y.data);
    } else {
      finish<kRows>(arrays.epilogue, sums, store_rows(rows_before * channels + channel, channels),
                    arrays.y);
    }
  }
};

}  // namespace jax_ops::depthwise::step
