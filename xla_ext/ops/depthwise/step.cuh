#pragma once

#include "ops/depthwise/general.cuh"

namespace jax_ops::depthwise {

// One step of decoding. A thread passes once over one channel's state and new input, in a few batch
// rows, and writes the outputs and the state moved on by one position.
template <typename T>
struct Step {
  static constexpr int kThreads = kStepThreads, kMinBlocks = sizeof(T) == 8 ? 4 : 8, kBatch = 4, kShifted = 3;
  using Acc = Accumulator<T>;

  Convolution conv;
  SmallDivider channel_tiles, row_tiles, dilation, positions;
  T* next_state;
  Arrays arrays;

  // With channels first the block's states are one run, which adjacent threads move together.
  JAX_OPS_DEVICE void shift_rows(int group, int64_t row, int rows, int first_channel) const {
    const int channels = conv.channels, kept = conv.pad, pitch = channels * kept;
    const int end = least(first_channel + kThreads, channels) * kept;
    const T *state = arrays.state.of<T>(group) + row * pitch, *x = arrays.x.of<T>(group) + row * channels;
    T* next = next_state + (group * conv.batch + row) * pitch;
    JAX_OPS_ROLLED
    for (int first = first_channel * kept + device::thread_index(); first < end; first += kShifted * kThreads) {
      Pack<T, 1> moved[kShifted][kStepRows] = {};
      JAX_OPS_UNROLL
      for (int i = 0, at = first; i < kShifted; ++i, at += kThreads) {
        const auto [channel, position] = positions.divide(at);
        const T* from = position + 1 < kept ? state + at + 1 : x + channel;
        JAX_OPS_UNROLL
        for (int r = 0; r < kStepRows; ++r, from += position + 1 < kept ? pitch : channels) moved[i][r].load_if(at < end && r < rows, from);
      }
      T* to = next + first;
      JAX_OPS_UNROLL
      for (int r = 0; r < kStepRows; ++r, to += pitch) {
        JAX_OPS_UNROLL
        for (int i = 0; i < kShifted; ++i) moved[i][r].store_if(first + i * kThreads < end && r < rows, to + i * kThreads);
      }
    }
  }

  JAX_OPS_DEVICE void operator()() const {
    const auto [tiles_before, channel_tile] = channel_tiles.divide(device::block_index());
    const auto [group, row_tile] = row_tiles.divide(tiles_before);
    const int channels = conv.channels, kept = conv.pad,
              channel = channel_tile * kThreads + device::thread_index();
    const int64_t row = int64_t{row_tile} * kStepRows, rows_before = group * conv.batch + row;
    const int rows = least<int64_t>(conv.batch - row, kStepRows), pitch = channels * kept;
    if (!conv.channels_last) shift_rows(group, row, rows, channel_tile * kThreads);
    if (channel >= channels) return;
    const int step = conv.channels_last ? channels : 1,
              lane = conv.channels_last ? channel : channel * kept;
    const T* state = arrays.state.of<T>(group) + row * pitch + lane;
    const T* x = arrays.x.of<T>(group) + row * channels + channel;
    T* next = next_state + rows_before * pitch + lane;
    const int64_t first_weight = group * arrays.weight.group_stride + channel * int(conv.width);

    Acc sums[kStepRows] = {}, bias = 0;
    JAX_OPS_ROLLED
    for (int first = 0; first <= kept; first += kBatch) {
      Pack<T, 1> inputs[kBatch][kStepRows] = {};
      Acc weights[kBatch];
      JAX_OPS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const T* from = first + i < kept ? state + (first + i) * step : x;
        const int gap = first + i < kept ? pitch : channels;
        JAX_OPS_UNROLL
        for (int r = 0; r < kStepRows; ++r, from += gap) inputs[i][r].load_if(r < rows, from);
      }
      JAX_OPS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int tap = dilation.quotient(least(first + i, kept));
        weights[i] = load_as<Acc>(arrays.weight.data, arrays.weight.type, first_weight + tap);
      }
      if (arrays.bias.data)
        bias = load_as<Acc>(arrays.bias.data, arrays.bias.type,
                            group * arrays.bias.group_stride + channel);
      JAX_OPS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int position = first + i;
        if (position > kept) break;
        const bool is_tap = dilation.divide(position).remainder == 0;
        T* to = next + (position - 1) * step;
        JAX_OPS_UNROLL
        for (int r = 0; r < kStepRows; ++r, to += pitch) {
          inputs[i][r].store_if(conv.channels_last && position > 0 && r < rows, to);
          if (is_tap) sums[r] += weights[i] * inputs[i][r][0];
        }
      }
    }
    JAX_OPS_UNROLL
    for (int r = 0; r < kStepRows; ++r) sums[r] += bias;
    activate<kStepRows>(conv.activation, sums);
    T* y = static_cast<T*>(arrays.y) + rows_before * channels + channel;
    JAX_OPS_UNROLL
    for (int r = 0; r < kStepRows; ++r, y += channels)
      Pack<T, 1>::of(sums + r).store_if(r < rows, y);
  }
};

}  // namespace jax_ops::depthwise
