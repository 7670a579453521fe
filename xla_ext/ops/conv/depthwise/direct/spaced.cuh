// Channels first, with every tap a whole number of vectors from its output. A block has one
// channel, and a thread loads one aligned vector for each tap; all but the first use of it hit the
// caches.
#pragma once

#include "ops/conv/depthwise/direct/plan.h"
#include "ops/conv/epilogue.cuh"
#include "ops/reduce/team.cuh"

namespace jax_ops::depthwise::direct {

template <typename T>
struct Spaced {
  static constexpr int V = kVectorOf<T>;
  using Vector = Pack<T, V>;

  const Convolution& conv;
  const SpacedPlan& plan;
  int instance, channel, part, width;
  float weights[kSpacedWidth], bias;

  JAX_OPS_DEVICE Spaced(const Convolution& conv, const SpacedPlan& plan, const Arrays& arrays)
      : conv(conv), plan(plan), width(conv.width) {
    const auto [rest, c] = plan.channels.divide(device::block_index());
    const auto [quotient, remainder] = plan.blocks_per_channel.divide(rest);
    channel = c, instance = quotient, part = remainder;
    const int64_t first = instance * arrays.weight.instance_stride + int64_t{channel} * width;
    JAX_OPS_UNROLL
    for (int k = 0; k < kSpacedWidth; ++k)
      weights[k] =
          k < width ? load_as<float>(arrays.weight.data, arrays.weight.type, first + k) : 0;
    bias = load_bias<float>(arrays.bias, instance, channel);
  }

  // Calls visit(rows before the channel's, position) for each of the thread's vectors.
  template <typename Visit>
  JAX_OPS_DEVICE void each_vector(Visit visit) const {
    const int end = least((part + 1) * plan.vectors_per_block, plan.vectors);
    JAX_OPS_ROLLED
    for (int i = part * plan.vectors_per_block + device::thread_index(); i < end;
         i += kSpacedThreads) {
      const auto [row, vector] = plan.vectors_per_row.divide(i);
      visit(int64_t{row} * int(conv.channels) + channel, vector * V);
    }
  }

  // Zero where a tap lies outside the row.
  JAX_OPS_DEVICE void load_taps(const T* row, int length, int position, int step,
                                Vector (&taps)[kSpacedWidth]) const {
    JAX_OPS_UNROLL
    for (int k = 0; k < kSpacedWidth; ++k, position += step) {
      if (k >= width) break;
      taps[k] = {};
      taps[k].load_if(unsigned(position) < unsigned(length), row + position);
    }
  }

  JAX_OPS_DEVICE T* result(void* data, int64_t rows_before, int length) const {
    return static_cast<T*>(data) + (instance * conv.batch * conv.channels + rows_before) * length;
  }
};

template <typename T, int>
struct SpacedFprop {
  static constexpr int kThreads = kSpacedThreads, kMinBlocks = 8, V = kVectorOf<T>;

  Convolution conv;
  SpacedPlan plan;
  Arrays arrays;

  JAX_OPS_DEVICE void operator()() const {
    const Spaced<T> me(conv, plan, arrays);
    me.each_vector([&](int64_t rows_before, int position) {
      Pack<T, V> taps[kSpacedWidth];
      me.load_taps(arrays.x.of<T>(me.instance) + rows_before * int(conv.length), conv.length,
                   position - int(conv.pad), conv.dilation, taps);
      float sums[V];
      JAX_OPS_UNROLL
      for (int v = 0; v < V; ++v) sums[v] = me.bias;
      JAX_OPS_UNROLL
      for (int k = 0; k < kSpacedWidth; ++k) {
        if (k >= me.width) break;
        JAX_OPS_UNROLL
        for (int v = 0; v < V; ++v) sums[v] += me.weights[k] * taps[k][v];
      }
      activate<V>(conv.activation, sums);
      Pack<T, V>::of(sums).store(me.result(arrays.y, rows_before, conv.out_length) + position);
    });
  }
};

// With no activation. A thread has a vector of x, and the vectors of dy whose windows hold it.
template <typename T, int>
struct SpacedBackward {
  static constexpr int kThreads = kSpacedThreads, kMinBlocks = 6, V = kVectorOf<T>;

  Convolution conv;
  SpacedPlan plan;
  Arrays arrays;

  JAX_OPS_DEVICE void operator()() const {
    const Spaced<T> me(conv, plan, arrays);
    const int length = conv.length, out_length = conv.out_length, dilation = conv.dilation;
    float totals[kSpacedWidth + 1] = {};  // the bias's last
    me.each_vector([&](int64_t rows_before, int position) {
      const T* dy = arrays.dy.of<T>(me.instance) + rows_before * out_length;
      Pack<T, V> taps[kSpacedWidth], x{}, own{};
      me.load_taps(dy, out_length, position + int(conv.pad), -dilation, taps);
      x.load_if(arrays.sums.of[0].data != nullptr,
                arrays.x.of<T>(me.instance) + rows_before * length + position);
      own.load_if(arrays.sums.of[1].data && position < out_length, dy + position);
      float sums[V];
      JAX_OPS_UNROLL
      for (int v = 0; v < V; ++v)
        sums[v] = arrays.x.data ? 0 : me.bias, totals[kSpacedWidth] += own[v];
      JAX_OPS_UNROLL
      for (int k = 0; k < kSpacedWidth; ++k) {
        if (k >= me.width) break;
        if (unsigned(position + int(conv.pad) - k * dilation) >= unsigned(out_length)) continue;
        JAX_OPS_UNROLL
        for (int v = 0; v < V; ++v)
          sums[v] += me.weights[k] * taps[k][v], totals[k] += x[v] * taps[k][v];
      }
      Pack<T, V>::of(sums).store_if(arrays.dx != nullptr,
                                    me.result(arrays.dx, rows_before, length) + position);
    });

    const int64_t channel = me.instance * conv.channels + me.channel;
    JAX_OPS_UNROLL
    for (int k = 0; k <= kSpacedWidth; ++k) {
      const bool is_bias = k == kSpacedWidth;
      if (!arrays.sums.of[is_bias].data || (!is_bias && k >= me.width)) continue;
      const float total = reduce::sum_team(totals[k], device::thread_index(), kThreads,
                                           device::shared<float>() + k * kThreads / kWarp);
      if (device::thread_index() == 0)
        reduce::store_sum(arrays.sums.of[is_bias], me.part,
                          is_bias ? channel : channel * me.width + k, total);
    }
  }
};

}  // namespace jax_ops::depthwise::direct
