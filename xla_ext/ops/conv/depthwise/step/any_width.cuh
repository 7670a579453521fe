#pragma once

#include "ops/conv/depthwise/step/plan.h"
#include "ops/conv/epilogue.cuh"

namespace jax_ops::depthwise::step {

// One step of decoding. A thread passes once over one channel's state and new input, in a few batch
// rows, and writes the outputs and the state moved on by one position.
template <typename T>
struct AnyWidthKernel {
  static constexpr int kThreads = kBlockThreads, kMinBlocks = sizeof(T) == 8 ? 2 : 4, kBatch = 4;
  using Acc = Accumulator<T>;

  Convolution conv;
  SmallDivider channel_tiles, row_tiles, dilation;
  bool staged;  // the next state passes through shared memory
  T* next_state;
  Arrays arrays;

  // With channels first the block's states are one run in each row, which leaves as whole vectors.
  JAX_OPS_DEVICE void store_staged(T* next, int count, int rows) const {
    using Vector = Pack<T, kVectorOf<T>>;
    const int kept = conv.pad, pitch = int(conv.channels) * kept, sharers = kThreads / kRows,
              row = device::thread_index() / sharers;
    device::sync_block();
    JAX_OPS_ROLLED
    for (int i = device::thread_index() % sharers * kVectorOf<T>; i < count * kept && row < rows;
         i += sharers * kVectorOf<T>) {
      Vector::load_shared(device::shared<T>() + row * kThreads * kept + i)
          .store(next + int64_t{row} * pitch + i);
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
    const T* state = arrays.state.of<T>(instance) + row * pitch + lane;
    const T* x = arrays.x.of<T>(instance) + row * channels + channel;
    T* next = next_state + rows_before * pitch;
    const int64_t first_weight =
        instance * arrays.weight.instance_stride + channel * int(conv.width);

    Acc sums[kRows] = {}, bias = 0;
    JAX_OPS_ROLLED
    for (int first = 0; first <= kept; first += kBatch) {
      Pack<T, 1> inputs[kBatch][kRows] = {};
      Acc weights[kBatch];
      JAX_OPS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const T* from = first + i < kept ? state + (first + i) * step : x;
        const int gap = first + i < kept ? pitch : channels;
        JAX_OPS_UNROLL
        for (int r = 0; r < kRows; ++r, from += gap) inputs[i][r].load_if(r < rows, from);
      }
      JAX_OPS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int tap = dilation.quotient(least(first + i, kept));
        weights[i] = load_as<Acc>(arrays.weight.data, arrays.weight.type, first_weight + tap);
      }
      bias = load_bias<Acc>(arrays.epilogue, instance, channel);
      JAX_OPS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int position = first + i;
        if (position > kept) break;
        const bool is_tap = dilation.divide(position).remainder == 0;
        JAX_OPS_UNROLL
        for (int r = 0; r < kRows && is_tap; ++r) sums[r] += weights[i] * inputs[i][r][0];
        if (position == 0) continue;
        if (staged) {
          T* to = device::shared<T>() + device::thread_index() * kept + position - 1;
          JAX_OPS_UNROLL
          for (int r = 0; r < kRows; ++r, to += kThreads * kept) inputs[i][r].store_shared(to);
        } else {
          T* to = next + lane + (position - 1) * step;
          JAX_OPS_UNROLL
          for (int r = 0; r < kRows; ++r, to += pitch) inputs[i][r].store_if(live && r < rows, to);
        }
      }
    }
    if (staged)
      store_staged(next + first_channel * kept, least(channels - first_channel, kThreads + 0),
                   rows);
    JAX_OPS_UNROLL
    for (int r = 0; r < kRows; ++r) sums[r] += bias;
    const auto store = from_registers<T, 1>([&](T* y, auto visit) {
      y += rows_before * channels + channel;
      JAX_OPS_UNROLL
      for (int r = 0; r < kRows; ++r, y += channels) visit(r, live && r < rows, y);
    });
    finish<kRows>(arrays.epilogue, sums, store, arrays.y);
  }
};

}  // namespace jax_ops::depthwise::step
