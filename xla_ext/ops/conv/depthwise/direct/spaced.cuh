// The kernels for taps that lie whole vectors from their output. A thread makes one vector after
// another, and all but the first use of each input hit the caches.
#pragma once

#include "ops/conv/depthwise/common/block.cuh"
#include "ops/conv/depthwise/direct/plan.h"

namespace jax_ops::depthwise::direct {

// The vectors that a slot's taps meet: those of x forward, and those of dy backward.
template <typename T, bool kBackward>
struct SpacedWindow {
  const Convolution& conv;
  int position;
  Pack<T, kVectorOf<T>> taps[kSpacedWidth];

  // `from` is the element at the slot's own position.
  JAX_OPS_DEVICE SpacedWindow(const Convolution& conv, const T* from, int position)
      : conv(conv), position(position) {
    JAX_OPS_UNROLL
    for (int tap = 0; tap < kSpacedWidth; ++tap) {
      if (tap >= int(conv.width)) break;
      taps[tap] = {};
      taps[tap].load_if(exists(distance(tap)), from + distance(tap));
    }
  }

  JAX_OPS_DEVICE int distance(int tap) const {
    return (tap * int(conv.dilation) - int(conv.pad)) * (kBackward ? -1 : 1);
  }

  JAX_OPS_DEVICE bool exists(int distance) const {
    return unsigned(position + distance) < unsigned(kBackward ? conv.out_length : conv.length);
  }

  // Calls visit(tap, u, the element). Where there is no output, a NaN in x must meet nothing.
  template <typename Visit>
  JAX_OPS_DEVICE void each_tap(Visit visit) const {
    JAX_OPS_UNROLL
    for (int tap = 0; tap < kSpacedWidth; ++tap) {
      if (tap >= int(conv.width)) break;
      if (kBackward && !exists(distance(tap))) continue;
      JAX_OPS_UNROLL
      for (int u = 0; u < kVectorOf<T>; ++u) visit(tap, u, taps[tap][u]);
    }
  }
};

// Calls use(row, position) for each of the thread's slots. hint(row, position) sends the first to
// L2 while the weights travel.
template <typename T, typename Hint, typename Use>
JAX_OPS_DEVICE void each_slot(ChannelBlock<T, kSpacedWidth>& block, const Plan& plan, Hint hint,
                              Use use) {
  const auto at = [&](int index, auto visit) {
    const auto [row, vector] = plan.slots_per_row.divide(index);
    visit(row, vector * kVectorOf<T>);
  };
  const int end = least((block.part + 1) * plan.run, plan.slots);
  int index = block.part * plan.run + device::thread_index();
  at(least(index, end - 1), hint);
  block.load_parameters();
  JAX_OPS_ROLLED
  for (; index < end; index += device::thread_count()) at(index, use);
}

template <typename T>
struct SpacedFprop {
  static constexpr int kThreads = kBlockThreads, kMinBlocks = 8, V = kVectorOf<T>;

  Convolution conv;
  Plan plan;
  Arrays arrays;

  JAX_OPS_DEVICE void operator()() const {
    ChannelBlock<T, kSpacedWidth> me(conv, plan, arrays);
    const T* x = me.operand(arrays.x, conv.length);
    T* y = me.result(arrays.y, conv.out_length);
    const auto hint = [&](int row, int position) {
      if (position < int(conv.length))
        device::prefetch(x + me.row_offset(row, conv.length) + position);
    };
    each_slot(me, plan, hint, [&](int row, int position) {
      const SpacedWindow<T, false> window(conv, x + me.row_offset(row, conv.length) + position,
                                          position);
      float sums[V];
      JAX_OPS_UNROLL
      for (float& sum : sums) sum = me.bias;
      window.each_tap([&](int tap, int u, float input) { sums[u] += me.weights[tap] * input; });
      finish<V>(arrays.epilogue, sums,
                pack_at<T, V>(me.row_offset(row, conv.out_length) + position), y);
    });
  }
};

// For a bare epilogue. A thread has a vector of x, and one window of dy serves both gradients.
template <typename T>
struct SpacedBackward {
  static constexpr int kThreads = kBlockThreads, kMinBlocks = 6, V = kVectorOf<T>;

  Convolution conv;
  Plan plan;
  Arrays arrays;

  JAX_OPS_DEVICE void operator()() const {
    ChannelBlock<T, kSpacedWidth> me(conv, plan, arrays);
    const T *x = me.operand(arrays.x, conv.length), *dy = me.operand(arrays.dy, conv.out_length);
    T* dx = me.result(arrays.dx, conv.length);
    const bool wants_weights = arrays.sums.of[0].data;
    const auto hint = [&](int row, int position) {
      if (position < int(conv.out_length))
        device::prefetch(dy + me.row_offset(row, conv.out_length) + position);
      if (wants_weights) device::prefetch(x + me.row_offset(row, conv.length) + position);
    };
    float totals[kSpacedWidth + 1] = {};
    each_slot(me, plan, hint, [&](int row, int position) {
      const T* own_dy = dy + me.row_offset(row, conv.out_length) + position;
      const int64_t offset = me.row_offset(row, conv.length) + position;
      const SpacedWindow<T, true> window(conv, own_dy, position);
      Pack<T, V> cotangents{}, own{};
      cotangents.load_if(window.exists(0), own_dy), own.load_if(wants_weights, x + offset);
      float inputs[V], sums[V];
      JAX_OPS_UNROLL
      for (int u = 0; u < V; ++u) {
        inputs[u] = own[u], sums[u] = arrays.x.data ? 0 : me.bias;
        totals[kSpacedWidth] += cotangents[u];
      }
      window.each_tap([&](int tap, int u, float cotangent) {
        sums[u] += me.weights[tap] * cotangent, totals[tap] += inputs[u] * cotangent;
      });
      Pack<T, V>::of(sums).store_if(arrays.dx != nullptr, dx + offset);
    });
    me.store_gradients(totals);
  }
};

}  // namespace jax_ops::depthwise::direct
