#pragma once

#include "ops/depthwise/general.cuh"

namespace jax_ops::depthwise {

// One step of decoding. A thread passes once over one channel's state and its new input, and writes
// the output and the state moved on by one position.
template <typename T>
struct Step {
  static constexpr int kThreads = kStepThreads, kMinBlocks = sizeof(T) == 8 ? 4 : 8, kBatch = 4;
  using Acc = Accumulator<T>;

  Convolution conv;
  SmallDivider channel_tiles, batch, dilation;
  T* next_state;
  Arrays arrays;

  JAX_OPS_DEVICE void operator()() const {
    const auto [rows_before, tile] = channel_tiles.divide(device::block_index());
    const auto [group, row] = batch.divide(rows_before);
    const int channels = conv.channels, kept = conv.pad,
              channel = tile * kThreads + device::thread_index();
    if (channel >= channels) return;
    const int step = conv.channels_last ? channels : 1,
              lane = conv.channels_last ? channel : channel * kept;
    const T* state = arrays.state.of<T>(group) + int64_t{row} * (channels * kept) + lane;
    const T* x = arrays.x.of<T>(group) + int64_t{row} * channels + channel;
    T* next = next_state + int64_t{rows_before} * (channels * kept) + lane;
    const int64_t first_weight = group * arrays.weight.group_stride + channel * int(conv.width);

    const int64_t bias_index = group * arrays.bias.group_stride + channel;
    Acc sum = arrays.bias.data ? load_as<Acc>(arrays.bias.data, arrays.bias.type, bias_index) : 0;
    JAX_OPS_ROLLED
    for (int first = 0; first <= kept; first += kBatch) {
      Pack<T, 1> inputs[kBatch];
      Acc weights[kBatch];
      JAX_OPS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        inputs[i] = Pack<T, 1>::load(first + i < kept ? state + (first + i) * step : x);
      }
      JAX_OPS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int tap = dilation.quotient(least(first + i, kept));
        weights[i] = load_as<Acc>(arrays.weight.data, arrays.weight.type, first_weight + tap);
      }
      JAX_OPS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int position = first + i;
        if (position > kept) break;
        if (position > 0) inputs[i].store(next + (position - 1) * step);
        if (dilation.divide(position).remainder == 0) sum += weights[i] * inputs[i][0];
      }
    }
    activate<1>(conv.activation, &sum);
    store_value(static_cast<T*>(arrays.y) + int64_t{rows_before} * channels + channel, sum);
  }
};

}  // namespace jax_ops::depthwise
