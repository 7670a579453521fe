#pragma once

#include "ops/conv/depthwise/register_window/totals.cuh"

namespace jax_ops::depthwise::register_window {

// Each output's cotangent is scattered into a second window, of input gradients, and a gradient is
// complete when it leaves that window. So an item walks H steps past its own, for dx alone.
template <typename T, int kShape>
struct BackwardKernel {
  static constexpr int H = kBackwardShapes[kShape].history, V = kBackwardShapes[kShape].channels;
  static constexpr int U = kBackwardShapes[kShape].steps,
                       kMinWidth = kBackwardShapes[kShape].min_width;
  static constexpr int kThreads = kBlockThreads, kMinBlocks = kBackwardShapes[kShape].min_blocks;
  using Thread = Walker<T, kMinWidth, H, V, U>;

  Convolution conv;
  Plan plan;
  Arrays arrays;

  JAX_OPS_DEVICE void walk(Thread& walker, const typename Thread::Item& item,
                           Totals<H, V>& totals) const {
    const bool activated = !arrays.epilogue.is_bare();
    const bool wants_weights = arrays.sums.of[0].data, wants_inputs = arrays.dx || arrays.dstate;
    const int last = item.steps + (wants_inputs ? H : 0);
    const int loaded = (last + U - 1) / U * U;
    const auto x =
        walker.path(arrays.x.of<T>(walker.instance), activated || wants_weights ? conv.length : 0,
                    item, item.position, -H, loaded);
    const auto dy = walker.path(arrays.dy.of<T>(walker.instance), conv.out_length, item,
                                walker.output_of(item), 0, loaded);
    const auto dx = walker.path(walker.result(arrays.dx, conv.length), conv.length, item,
                                item.position, 0, arrays.dx ? item.steps : 0);

    Pack<T, V> history[H], next_x[U], next_dy[U];
    walker.load_history(item, x, history);
    x.load(0, next_x);
    dy.load(0, next_dy);
    walker.unpack(history, walker.window);
    float scattered[(H + U) * V] = {};

    JAX_OPS_ROLLED
    for (int step = 0; step < last; step += U) {
      float cotangents[U * V];
      walker.unpack(next_x, walker.window + H * V);
      walker.unpack(next_dy, cotangents);
      if (step + U < last) {
        x.load(step + U, next_x);
        dy.load(step + U, next_dy);
      }
      Pack<uint8_t, U> counts{};
      const bool masked =
          (arrays.taps.data || !dy.covers(step, U)) && walker.count_taps(item, dy, step, counts);
      if (activated) {
        float sums[U * V];
        walker.convolve(masked, counts, sums);
        pull_back<U * V>(arrays.epilogue, sums, cotangents);
      }
      if (step < item.steps) totals.add(walker, masked, counts, cotangents);
      if (wants_inputs) {
        walker.scatter(item, step, masked, counts, cotangents, scattered);
        dx.template store<U>(step - H, scattered);
        walker.shift(scattered);
      }
      walker.shift(walker.window);
    }
  }

  JAX_OPS_DEVICE void operator()() const {
    Thread walker(conv, plan, arrays);
    walker.load_parameters();
    Totals<H, V> totals{};
    JAX_OPS_ROLLED
    for (int index = walker.part * walker.rows + walker.row; walker.has(index);
         index += plan.parts * walker.rows) {
      walk(walker, walker.item(index), totals);
    }
    totals.store(walker);
  }
};

}  // namespace jax_ops::depthwise::register_window
