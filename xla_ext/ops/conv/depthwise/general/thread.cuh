// What the general forward and backward kernels share: any shape, with every loop at run time.
#pragma once

#include "ops/conv/depthwise/common/prologue.cuh"
#include "ops/conv/depthwise/general/plan.h"
#include "ops/conv/epilogue.cuh"

namespace jax_ops::depthwise::general {

// One channel of one batch row.
template <typename T>
struct Line {
  T* data;
  int64_t step;

  JAX_OPS_DEVICE T* at(int64_t position) const { return data + position * step; }
};

template <typename T>
JAX_OPS_DEVICE Line<T> line_of(T* array, const Convolution& conv, int64_t row, int64_t channel,
                               int64_t channels, int64_t length) {
  if (conv.channels_last) return {array + row * length * channels + channel, channels};
  return {array + (row * channels + channel) * length, 1};
}

// A thread has one channel, and kPositions positions that lie `spacing` apart.
template <typename T, bool kFused = false>
struct GeneralThread {
  using Acc = Accumulator<T>;

  const Convolution& conv;
  const ArraysOf<kFused>& arrays;
  int instance, part, local_channel, local_position, spacing;
  int64_t first_channel, channel;

  JAX_OPS_DEVICE GeneralThread(const Convolution& conv, const Plan& plan,
                               const ArraysOf<kFused>& arrays)
      : conv(conv), arrays(arrays), spacing(1 << plan.position_bits) {
    // Neighbouring blocks take neighbouring memory.
    const SmallDivider& fast = conv.channels_last ? plan.channel_tiles : plan.blocks_per_tile;
    const SmallDivider& slow = conv.channels_last ? plan.blocks_per_tile : plan.channel_tiles;
    const auto [rest, inner] = fast.divide(device::block_index());
    const auto [quotient, outer] = slow.divide(rest);
    const int me = device::thread_index(),
              low_bits = conv.channels_last ? plan.channel_bits : plan.position_bits;
    const int low = me & ((1 << low_bits) - 1), high = me >> low_bits;
    instance = quotient, part = conv.channels_last ? outer : inner;
    local_channel = conv.channels_last ? low : high,
    local_position = conv.channels_last ? high : low;
    first_channel = int64_t{conv.channels_last ? inner : outer} << plan.channel_bits;
    channel = first_channel + local_channel;
  }

  JAX_OPS_DEVICE Acc weight(int64_t out_channel, int64_t tap) const {
    const int64_t index = instance * arrays.weight.instance_stride + out_channel * conv.width + tap;
    return load_as<Acc>(arrays.weight.data, arrays.weight.type, index);
  }

  JAX_OPS_DEVICE Acc bias(int64_t out_channel) const {
    return load_bias<Acc>(arrays.epilogue, instance, out_channel);
  }

  // Whether a tap of an output counts, if there are `taps`.
  JAX_OPS_DEVICE bool counts(int64_t row, int64_t output, int64_t tap) const {
    if (output < 0 || output >= conv.out_length) return false;
    const int64_t index = row * conv.out_length + output;
    const int count = arrays.taps.type == Type::kU8
                          ? load_value(arrays.taps.template of<uint8_t>(instance) + index)
                          : load_value(arrays.taps.template of<int32_t>(instance) + index);
    return conv.width - tap <= count;
  }

  // N elements of a line, from `position` on; zero outside [0, length).
  template <int N>
  static JAX_OPS_DEVICE void gather(const Line<const T>& line, int64_t position, int64_t gap,
                                    int64_t length, Pack<T, 1> (&packs)[N]) {
    const T* from = device::keep(line.at(position));
    const int64_t step = gap * line.step * int{sizeof(T)};
    if (position >= 0 && position + (N - 1) * gap < length) {
      JAX_OPS_UNROLL
      for (int i = 0; i < N; ++i, from = device::advanced(from, step))
        packs[i] = Pack<T, 1>::load(from);
    } else {
      JAX_OPS_UNROLL
      for (int i = 0; i < N; ++i, from = device::advanced(from, step), position += gap) {
        packs[i] = {};
        packs[i].load_if(uint64_t(position) < uint64_t(length), from);
      }
    }
  }

  template <typename U = T>
  JAX_OPS_DEVICE Line<U> line_in(const Signal& signal, int64_t row, int64_t own_channel) const {
    return {signal.at<T>(instance, row, own_channel, 0), signal.position_stride};
  }

  // The same of a neighbour. One that was left out has no length.
  template <int N>
  JAX_OPS_DEVICE Packs<T, 1, N> gather(const Signal& signal, int64_t row, int64_t own_channel,
                                       int64_t position, int64_t gap) const {
    Packs<T, 1, N> packs;
    gather(line_in<const T>(signal, row, own_channel), position, gap, signal.length, packs.of);
    return packs;
  }

  // The same of x or u, with the state in place of the padding.
  template <int N>
  JAX_OPS_DEVICE void gather_inputs(int64_t row, int64_t in_channel, int64_t position, int64_t gap,
                                    Pack<T, 1> (&packs)[N]) const {
    const auto line = [&](const Operand& array, int64_t length) {
      return line_of(array.of<T>(instance), conv, row, in_channel, conv.channels, length);
    };
    if constexpr (kFused) {
      const auto u =
          Prologue<T, 1>(conv, arrays, instance, in_channel)
              .template apply<N>(
                  gather<N>(arrays.input, row, in_channel, position, gap),
                  gather<N>(arrays.input_gate, row, in_channel, position, gap),
                  [&](int i) { return uint64_t(position + i * gap) < uint64_t(conv.length); });
      JAX_OPS_UNROLL
      for (int i = 0; i < N; ++i) packs[i] = Pack<T, 1>::repeat(u.bits(i));
    } else {
      gather(line(arrays.x, conv.length), position, gap, conv.length, packs);
    }
    if (JAX_OPS_LIKELY(!arrays.state.data || position >= 0)) return;
    const auto state = line(arrays.state, conv.pad);
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i, position += gap) {
      if (-conv.pad <= position && position < 0)
        packs[i] = Pack<T, 1>::load(state.at(position + conv.pad));
    }
  }

  // The activation's inputs at N outputs from `output` on. Later taps find their inputs in L1.
  template <int N>
  JAX_OPS_DEVICE void convolve(int64_t row, int64_t in_channel, int64_t out_channel, int64_t output,
                               Acc (&sums)[N]) const {
    const Acc offset = bias(out_channel);
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i) sums[i] = offset;
    int64_t position = output * conv.stride - conv.pad;
    JAX_OPS_ROLLED
    for (int tap = 0; tap < conv.width; ++tap, position += conv.dilation) {
      Pack<T, 1> inputs[N];
      gather_inputs(row, in_channel, position, spacing * conv.stride, inputs);
      const Acc w = weight(out_channel, tap);
      if (!JAX_OPS_LIKELY(!arrays.taps.data)) {
        JAX_OPS_UNROLL
        for (int i = 0; i < N; ++i)
          inputs[i] = counts(row, output + i * spacing, tap) ? inputs[i] : Pack<T, 1>{};
      }
      JAX_OPS_UNROLL
      for (int i = 0; i < N; ++i) sums[i] += w * inputs[i][0];
    }
  }

  // Calls visit(i, whether it exists, its address) for the thread's N positions.
  template <int N, typename Visit>
  JAX_OPS_DEVICE void each(const Line<T>& line, int64_t position, int64_t length,
                           Visit visit) const {
    T* at = line.at(position);
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i, position += spacing) {
      visit(i, uint64_t(position) < uint64_t(length), at);
      at = device::advanced(at, spacing * line.step * int{sizeof(T)});
    }
  }

  template <int N>
  JAX_OPS_DEVICE void scatter(const Line<T>& line, int64_t position, int64_t length,
                              const Acc (&values)[N]) const {
    each<N>(line, position, length,
            [&](int i, bool exists, T* to) { Pack<T, 1>::of(values + i).store_if(exists, to); });
  }

  template <int N>
  JAX_OPS_DEVICE void scatter(const Signal& signal, int64_t row, int64_t own_channel,
                              int64_t position, const Acc (&values)[N]) const {
    scatter(line_in(signal, row, own_channel), position, signal.length, values);
  }
};

}  // namespace jax_ops::depthwise::general
