#pragma once

#include "ops/conv/dense/few_channels/gradients.cuh"
#include "ops/conv/dense/few_channels/thin_side.cuh"

namespace jax_ops::dense::few_channels {

// The tensor cores want a square one way round for the gradients and the other way for the thin
// side. A warp that makes both turns it in shared memory.
template <typename T, bool kLast>
struct GatherKernel {
  static constexpr int kThreads = kGatherWarps * kWarp, kMinBlocks = 1;
  using Warp = SquareWarp<T, kLast>;
  using Square = typename Warp::Square;
  using Gradients = ParameterGradients<T, kLast>;
  using Side = ThinSide<T, kLast>;

  GatherPlan plan;

  template <bool kSums, bool kResult>
  JAX_OPS_DEVICE void run() const {
    using Loaded = typename std::conditional_t<kSums, Gradients, Side>::Loaded;
    const Warp warp(plan);
    const T* origin =
        device::keep(warp.wide(plan.wide.data, Loaded::line_of(warp), Loaded::element_of(warp)));
    Square next = warp.square(warp.split);
    Loaded square;
    square.load(warp, next, warp.moved(origin, next));
    Gradients gradients{plan, warp};
    if constexpr (kSums) gradients.prepare(), gradients.fetch(next);
    Side side{plan, warp};
    if constexpr (kResult) side.prepare();
    const Turntable turntable(warp.index, warp.g, warp.q);

    JAX_OPS_ROLLED
    for (int item = warp.split, half = 0; item < plan.items; item += plan.splits, half ^= 1) {
      const Square at = next;
      // After the last comes a square outside the row, since a load that may not happen would hold
      // registers.
      next = warp.square(item + plan.splits);
      if (item + plan.splits >= plan.items) next = {0, int(plan.wide.length)};
      float* staged = device::shared<float>() + plan.staged_offset + half * plan.half_floats;
      Rows rows;
      if constexpr (kSums) {
        gradients.add(at, square, kResult || plan.x_is_thin,
                      kResult ? plan.halo - warp.along * kSquare : 0, rows);
      } else {
        square.round(rows);
      }
      if constexpr (kSums && kResult) turntable.give(rows);
      square.load(warp, next, warp.moved(origin, next));
      if constexpr (kSums && kResult) turntable.take(rows);
      if constexpr (kResult) side.stage(rows, staged);
      if constexpr (kSums) gradients.fetch(next);
      if constexpr (kResult) device::sync_block(), side.store(at, staged);
    }
    if constexpr (kSums) gradients.store();
  }

  JAX_OPS_DEVICE void operator()() const {
    if (!plan.sums.of[0].data) return run<false, true>();
    plan.result ? run<true, true>() : run<true, false>();
  }
};

}  // namespace jax_ops::dense::few_channels
