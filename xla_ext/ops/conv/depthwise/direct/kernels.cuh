// The kernels for near and for spaced windows. A thread makes one vector after another.
#pragma once

#include "ops/conv/depthwise/common/block.cuh"
#include "ops/conv/depthwise/direct/windows.cuh"

namespace jax_ops::depthwise::direct {

// Calls use(slot, load(slot)) for each of the thread's slots. If registers allow, the next one is
// in flight meanwhile, and hint(slot) sends the one after that to L2.
template <typename Window, typename Block, typename Load, typename Hint, typename Use>
JAX_OPS_DEVICE void each_slot(Block& block, const Plan& plan, Load load, Hint hint, Use use) {
  struct Slot {
    int row, position;
  };
  const auto locate = [&](int index) {
    const auto [row, vector] = plan.slots_per_row.divide(index);
    return Slot{row, vector * Window::V};
  };
  const int threads = device::thread_count(), end = least((block.part + 1) * plan.run, plan.slots);
  int index = block.part * plan.run + device::thread_index();
  if constexpr (Window::kIsSmall) {
    Slot next = locate(least(index, end - 1));
    auto loaded = load(next);
    block.load_parameters();
    JAX_OPS_ROLLED
    for (; index < end; index += threads) {
      const Slot slot = next;
      const auto current = loaded;
      if (index + threads < end) loaded = load(next = locate(index + threads));
      if (plan.prefetches && index + 2 * threads < end) hint(locate(index + 2 * threads));
      use(slot, current);
    }
  } else {
    hint(locate(least(index, end - 1)));
    block.load_parameters();
    JAX_OPS_ROLLED
    for (; index < end; index += threads) use(locate(index), load(locate(index)));
  }
}

template <typename T, typename Window>
struct FpropKernel {
  static constexpr int kThreads = kBlockThreads, kMinBlocks = Window::kMinBlocks, V = Window::V;

  Convolution conv;
  Plan plan;
  Arrays arrays;

  JAX_OPS_DEVICE void operator()() const {
    ChannelBlock<T, Window::kPlaces> me(conv, plan, arrays);
    const int64_t out_length = Window::out_length(conv);
    const T* x = me.operand(arrays.x, conv.length);
    T* y = me.result(arrays.y, out_length);
    const auto x_at = [&](auto at) { return x + me.row_offset(at.row, conv.length) + at.position; };
    const auto load = [&](auto at) { return Window(conv, x_at(at), at.position); };
    const auto hint = [&](auto at) {
      if (Window::kIsSmall || at.position < int(conv.length)) device::prefetch(x_at(at));
    };
    each_slot<Window>(me, plan, load, hint, [&](auto at, const Window& window) {
      float sums[V];
      JAX_OPS_UNROLL
      for (float& sum : sums) sum = me.bias;
      window.each_tap(conv, plan.places, at.position, [&](int place, int u, float input, bool) {
        sums[u] += me.weights[place] * input;
      });
      finish<V>(arrays.epilogue, sums,
                pack_at<T, V>(me.row_offset(at.row, out_length) + at.position), y);
    });
  }
};

// For a bare epilogue. A thread has a vector of x, and one window of dy serves both gradients.
template <typename T, typename Window>
struct BackwardKernel {
  static constexpr int kThreads = kBlockThreads, kMinBlocks = Window::kMinBlocks, V = Window::V,
                       kPlaces = Window::kPlaces;

  Convolution conv;
  Plan plan;
  Arrays arrays;

  struct Loaded {
    Window dy;
    Pack<T, V> x;
  };

  JAX_OPS_DEVICE void operator()() const {
    ChannelBlock<T, kPlaces> me(conv, plan, arrays);
    const int64_t out_length = Window::out_length(conv);
    const T *x = me.operand(arrays.x, conv.length), *dy = me.operand(arrays.dy, out_length);
    T* dx = me.result(arrays.dx, conv.length);
    const bool wants_weights = arrays.sums.of[0].data;
    const auto in_x = [&](auto at) { return me.row_offset(at.row, conv.length) + at.position; };
    const auto in_dy = [&](auto at) { return me.row_offset(at.row, out_length) + at.position; };
    const auto load = [&](auto at) {
      Loaded loaded{Window(conv, dy + in_dy(at), at.position), {}};
      loaded.x.load_if(wants_weights, x + in_x(at));
      return loaded;
    };
    const auto hint = [&](auto at) {
      if (Window::kIsSmall || at.position < int(out_length)) device::prefetch(dy + in_dy(at));
      if (wants_weights) device::prefetch(x + in_x(at));
    };
    float totals[kPlaces + 1] = {};
    each_slot<Window>(me, plan, load, hint, [&](auto at, const Loaded& loaded) {
      float inputs[V], sums[V];
      JAX_OPS_UNROLL
      for (int u = 0; u < V; ++u) {
        inputs[u] = loaded.x[u], sums[u] = arrays.x.data ? 0 : me.bias;
        totals[kPlaces] += loaded.dy.own[u];
      }
      loaded.dy.each_tap(conv, plan.places, at.position,
                         [&](int place, int u, float cotangent, bool exists) {
                           sums[u] += me.weights[place] * cotangent;
                           // Where there is no output, a NaN in x must meet nothing.
                           if (exists) totals[place] += inputs[u] * cotangent;
                         });
      Pack<T, V>::of(sums).store_if(arrays.dx != nullptr, dx + in_x(at));
    });
    me.store_gradients(totals);
  }
};

}  // namespace jax_ops::depthwise::direct
