#pragma once

#include "ops/conv/depthwise/register_window/walker.cuh"

namespace jax_ops::depthwise::register_window {

template <typename T, int kShape>
struct FpropKernel {
  static constexpr int H = kFpropShapes[kShape].history, V = kFpropShapes[kShape].channels;
  static constexpr int U = kFpropShapes[kShape].steps, kMinWidth = kFpropShapes[kShape].min_width;
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kMinBlocks = kFpropShapes[kShape].min_blocks - (sizeof(T) == 4);

  Convolution conv;
  Plan plan;
  Arrays arrays;

  JAX_OPS_DEVICE void operator()() const {
    Walker<T, kMinWidth, H, V, U> walker(conv, plan, arrays);
    const int index = walker.part * walker.rows + walker.row;
    const bool busy = walker.has(index);
    auto item = walker.item(busy ? index : 0);
    if (!busy) item.steps = 0;
    const auto x = walker.path(arrays.x.of<T>(walker.instance), busy ? conv.length : 0, item,
                               item.position, 1 - walker.width, item.steps);

    // The first inputs travel while the weights are staged.
    Pack<T, V> history[H] = {}, next[U];
    if (busy) walker.load_history(item, x, history);
    x.load(0, next);
    walker.load_parameters();
    if (!busy) return;
    const auto y = walker.path(walker.result(arrays.y, conv.out_length), conv.out_length, item,
                               walker.output_of(item), 0, item.steps);
    walker.unpack(history, walker.window);

    JAX_OPS_ROLLED
    for (int step = 0; step < item.steps; step += U) {
      walker.unpack(next, walker.window + H * V);
      if (step + U < item.steps) x.load(step + U, next);
      // A long window leaves registers for too few loads in flight.
      if (H >= 8) x.template prefetch<U>(step + 2 * U);
      Pack<uint8_t, U> counts{};
      const bool masked = arrays.taps.data && walker.count_taps(item, y, step, counts);
      float sums[U * V];
      walker.convolve(masked, counts, sums);
      const auto store = from_registers<T, V>([&](T* origin, auto visit) {
        Path<T, V>{origin, y.step_bytes, y.begin, y.end}.template each<U>(step, visit);
      });
      finish<U * V>(arrays.epilogue, sums, store, y.origin);
      walker.shift(walker.window);
    }
  }
};

}  // namespace jax_ops::depthwise::register_window
