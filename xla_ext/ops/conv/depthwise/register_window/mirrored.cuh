#pragma once

#include "ops/conv/depthwise/register_window/totals.cuh"
#include "ops/conv/finite.cuh"

namespace jax_ops::depthwise::register_window {

// The backward pass of a bare epilogue, which needs no window of x. dx is then the convolution of
// dy with the taps reversed, and dweight pairs each x with that same window of dy. `conv` and
// `plan` describe that convolution, from dy to dx.
template <typename T, int kShape>
struct MirroredKernel {
  static constexpr int H = kMirroredShapes[kShape].history, V = kMirroredShapes[kShape].channels;
  static constexpr int U = kMirroredShapes[kShape].steps,
                       kMinWidth = kMirroredShapes[kShape].min_width;
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kMinBlocks =
      kMirroredShapes[kShape].min_blocks - (V * sizeof(T) == kVectorBytes);
  // Fewer taps serve only short walks, and more leave no time for the extra instructions.
  static constexpr bool kPrefetches = H == 8;
  using Thread = Walker<T, kMinWidth, H, V, U>;

  Convolution conv;
  Plan plan;
  Arrays arrays;

  JAX_OPS_DEVICE void walk(Thread& walker, const typename Thread::Item& item,
                           Totals<H, V>& totals) const {
    const auto dy = walker.path(arrays.dy.of<T>(walker.instance), conv.length, item, item.position,
                                1 - walker.width, item.steps);
    const auto x = walker.path(arrays.x.of<T>(walker.instance), conv.out_length, item,
                               walker.output_of(item), 0, item.steps);
    const auto dx = walker.path(walker.result(arrays.dx, conv.out_length), conv.out_length, item,
                                walker.output_of(item), 0, item.steps);
    Pack<T, V> history[H], next_x[U], next_dy[U];
    dy.load(-H, history);
    dy.load(0, next_dy);
    x.load(0, next_x);
    walker.unpack(history, walker.window);
    JAX_OPS_UNROLL
    for (int i = 0; i < H * V; ++i) totals.bias[i % V] += item.first_run ? walker.window[i] : 0;

    JAX_OPS_ROLLED
    for (int step = 0; step < item.steps; step += U) {
      float inputs[U * V], sums[U * V] = {};
      walker.unpack(next_dy, walker.window + H * V);
      walker.unpack(next_x, inputs);
      if (step + U < item.steps) {
        dy.load(step + U, next_dy);
        x.load(step + U, next_x);
      }
      if (kPrefetches) {
        dy.template prefetch<U>(step + 2 * U);
        x.template prefetch<U>(step + 2 * U);
      }
      JAX_OPS_UNROLL
      for (int i = 0; i < U * V; ++i) totals.bias[i % V] += walker.window[H * V + i];
      float zero = 0;
      if (!dy.covers(step + 1 - walker.width, walker.width - 1 + U))
        zero = zero_if_finite<U * V>([&](int i) { return inputs[i]; });
      const int first = dy.begin - step + H, end = dy.end - step + H;
      const auto add = [&]<bool kMasked>(std::bool_constant<kMasked>) {
        walker.each_tap(false, {}, [&](int r, int v, int i, int j) {
          sums[i] += walker.weights[r][v] * walker.window[j];
          if (!kMasked || (first <= j / V && j / V < end))
            totals.weights[r][v] += inputs[i] * walker.window[j];
        });
      };
      JAX_OPS_LIKELY(zero == 0) ? add(std::false_type{}) : add(std::true_type{});
      dx.template store<U>(step, sums);
      walker.shift(walker.window);
    }
  }

  JAX_OPS_DEVICE void operator()() const {
    Thread walker(conv, plan, arrays);
    walker.load_parameters(true);
    Totals<H, V> totals{};
    JAX_OPS_ROLLED
    for (int index = walker.part * walker.rows + walker.row; walker.has(index);
         index += plan.parts * walker.rows) {
      walk(walker, walker.item(index), totals);
    }
    totals.store(walker, true);
  }
};

}  // namespace jax_ops::depthwise::register_window
