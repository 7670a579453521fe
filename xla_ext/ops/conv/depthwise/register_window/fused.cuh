// The walks of fprop.cuh and backward.cuh with their neighbours, for channels last.
#pragma once

#include "ops/conv/depthwise/common/prologue.cuh"
#include "ops/conv/depthwise/register_window/totals.cuh"

namespace jax_ops::depthwise::register_window {

template <typename T, FusedShape kShape>
struct FusedWalker : Walker<T, kShape.min_width, kShape.history, kShape.channels, kShape.steps> {
  static constexpr int H = kShape.history, V = kShape.channels, U = kShape.steps;
  using Base = Walker<T, kShape.min_width, H, V, U>;
  using Item = typename Base::Item;
  using Run = Packs<T, V, U>;
  using Base::conv;

  // The same steps of any array that is like x, or of any that is like y.
  struct Steps {
    const FusedWalker& walker;
    int row, position, begin, end;

    // One that was left out has no steps.
    JAX_OPS_DEVICE Path<T, V> in(const Signal& signal) const {
      return {signal.at<T>(walker.instance, row, walker.channel, position),
              int(walker.conv.dilation) * int(signal.position_stride) * int{sizeof(T)}, begin,
              signal.data ? end : begin};
    }
  };

  const FusedArrays& arrays;
  Prologue<T, V> prologue;

  JAX_OPS_DEVICE FusedWalker(const Convolution& conv, const Plan& plan, const FusedArrays& arrays)
      : Base(conv, plan, arrays),
        arrays(arrays),
        prologue(conv, arrays, this->instance, this->channel) {}

  JAX_OPS_DEVICE Steps steps(int length, const Item& item, int position, int begin, int end) const {
    const Path<T, V> path = this->path(nullptr, length, item, position, begin, end);
    return {*this, item.row, position, path.begin, path.end};
  }

  JAX_OPS_DEVICE bool has_input_gate() const { return !kShape.is_lean && arrays.input_gate.data; }
  JAX_OPS_DEVICE bool has_gate() const { return !kShape.is_lean && arrays.gate.data; }

  // N steps of u from `first` on, of which `x` has the range.
  template <int N>
  JAX_OPS_DEVICE void make_u(const Path<T, V>& x, int first, const Packs<T, V, N>& inputs,
                             const Packs<T, V, N>& gate, float* to) const {
    if constexpr (kShape.is_lean) {
      Base::unpack(inputs.of, to);
    } else {
      const auto u = prologue.template apply<N * V>(
          inputs, gate, [&](int i) { return x.covers(first + i / V, 1); });
      JAX_OPS_UNROLL
      for (int i = 0; i < N * V; ++i) to[i] = u[i];
    }
  }

  // The H steps before step 0.
  struct History {
    Packs<T, V, H> x, gate = {}, state = {};
  };

  JAX_OPS_DEVICE History load_history(const Item& item, const Path<T, V>& x,
                                      const Path<T, V>& gate) const {
    History history;
    x.load(-H, history.x.of);
    if (has_input_gate()) gate.load(-H, history.gate.of);
    if (!JAX_OPS_LIKELY(!arrays.state.data) && item.steps > 0)
      this->path(arrays.state.of<T>(this->instance), conv.pad, item, item.position + conv.pad, -H,
                 0)
          .load(-H, history.state.of);
    return history;
  }

  JAX_OPS_DEVICE void begin_window(const Path<T, V>& x, const History& history) {
    make_u(x, -H, history.x, history.gate, this->window);
    JAX_OPS_UNROLL
    for (int i = 0; i < H * V; ++i) this->window[i] += history.state[i];
  }
};

template <typename T, int kShape>
struct FusedFprop {
  using Thread = FusedWalker<T, kFusedFpropShapes[kShape]>;
  static constexpr int H = Thread::H, V = Thread::V, U = Thread::U, kThreads = kBlockThreads;
  static constexpr int kMinBlocks = kFusedFpropShapes[kShape].min_blocks - (sizeof(T) == 4);

  Convolution conv;
  Plan plan;
  FusedArrays arrays;

  JAX_OPS_DEVICE void operator()() const {
    Thread walker(conv, plan, arrays);
    const int index = walker.part * walker.rows + walker.row;
    const bool busy = walker.has(index);
    auto item = walker.item(busy ? index : 0);
    if (!busy) item.steps = 0;
    const auto inputs =
        walker.steps(busy ? conv.length : 0, item, item.position, 1 - walker.width, item.steps);
    const auto outputs = walker.steps(conv.out_length, item, walker.output_of(item), 0, item.steps);
    const auto x = inputs.in(arrays.input), input_gate = inputs.in(arrays.input_gate);
    const auto gate = outputs.in(arrays.gate), residual = outputs.in(arrays.residual),
               y = outputs.in(arrays.part_of(walker.channel));

    typename Thread::Run next_x, next_gate{};
    const auto load = [&](int step) {
      x.load(step, next_x.of);
      if (walker.has_input_gate()) input_gate.load(step, next_gate.of);
    };
    const auto history = walker.load_history(item, x, input_gate);
    load(0);
    walker.load_parameters();
    if (!busy) return;
    walker.begin_window(x, history);

    JAX_OPS_ROLLED
    for (int step = 0; step < item.steps; step += U) {
      SourceValues<typename Thread::Run> sources;
      if (walker.has_gate()) gate.load(step, sources.factors.of);
      if (arrays.residual.data) residual.load(step, sources.residual.of);
      walker.make_u(x, step, next_x, next_gate, walker.window + H * V);
      if (step + U < item.steps) load(step + U);
      if (walker.has_gate()) gate.template prefetch<U>(step + U);
      x.template prefetch<U>(step + 2 * U), residual.template prefetch<U>(step + U);
      if (walker.has_input_gate()) input_gate.template prefetch<U>(step + 2 * U);
      Pack<uint8_t, U> counts{};
      const bool masked = arrays.taps.data && walker.count_taps(item, y, step, counts);
      float sums[U * V];
      walker.convolve(masked, counts, sums);
      const Sources present{walker.has_gate() ? arrays.gate.data : nullptr, arrays.residual.data};
      finish<U * V>(
          arrays.epilogue, present, sources, sums,
          [&](void*, const float* values) { y.template store<U>(step, values); }, nullptr);
      walker.shift(walker.window);
    }
  }
};

// The cotangent of u is complete H steps late, so the prologue's operands are read again there,
// from the caches.
template <typename T, int kShape>
struct FusedBackward {
  using Thread = FusedWalker<T, kFusedBackwardShapes[kShape]>;
  using Run = typename Thread::Run;
  static constexpr int H = Thread::H, V = Thread::V, U = Thread::U, kThreads = kBlockThreads;
  static constexpr int kMinBlocks = kFusedBackwardShapes[kShape].min_blocks;
  static constexpr bool kIsLean = kFusedBackwardShapes[kShape].is_lean;

  Convolution conv;
  Plan plan;
  FusedArrays arrays;

  JAX_OPS_DEVICE void walk(Thread& walker, const typename Thread::Item& item,
                           Totals<H, V>& totals) const {
    const bool wants_inputs = arrays.wants_inputs();
    const int last = item.steps + (wants_inputs ? H : 0), loaded = (last + U - 1) / U * U;
    const auto inputs = walker.steps(conv.length, item, item.position, -H, loaded);
    const auto outputs = walker.steps(conv.out_length, item, walker.output_of(item), 0, loaded);
    // The paths of the item's own steps.
    const auto own = [&](Path<T, V> path) {
      path.begin = most(path.begin, 0), path.end = least(path.end, item.steps);
      return path;
    };
    const auto x = inputs.in(arrays.input), input_gate = inputs.in(arrays.input_gate);
    const auto dy = outputs.in(arrays.part_of(walker.channel)), gate = outputs.in(arrays.gate);
    const auto dx = own(inputs.in(arrays.dinput)), residual = own(inputs.in(arrays.residual));

    Run next_x, next_dy, next_input_gate{}, next_gate{};
    const auto load = [&](int step) {
      x.load(step, next_x.of), dy.load(step, next_dy.of);
      if (walker.has_input_gate()) input_gate.load(step, next_input_gate.of);
      if (walker.has_gate()) gate.load(step, next_gate.of);
    };
    const auto history = walker.load_history(item, x, input_gate);
    load(0);
    walker.begin_window(x, history);
    float scattered[(H + U) * V] = {};

    JAX_OPS_ROLLED
    for (int step = 0; step < last; step += U) {
      float cotangents[U * V];
      walker.make_u(x, step, next_x, next_input_gate, walker.window + H * V);
      walker.unpack(next_dy.of, cotangents);
      const Run gates = next_gate;
      Run late_x{}, late_gate{}, late_residual{};
      if (arrays.residual.data) residual.load(step - H, late_residual.of);
      if (!kIsLean) own(x).load(step - H, late_x.of);
      if (walker.has_input_gate()) own(input_gate).load(step - H, late_gate.of);
      if (step + U < last) load(step + U);
      if (kIsLean) {  // the other is faster without
        x.template prefetch<U>(step + 2 * U), dy.template prefetch<U>(step + 2 * U);
        residual.template prefetch<U>(step + U);
      }
      Pack<uint8_t, U> counts{};
      const bool masked =
          (arrays.taps.data || !dy.covers(step, U)) && walker.count_taps(item, dy, step, counts);
      if (arrays.dresidual.data)
        own(outputs.in(arrays.dresidual)).template store<U>(step, cotangents);
      if (!arrays.epilogue.is_bare() || walker.has_gate()) {
        float sums[U * V], dgate[U * V];
        walker.convolve(masked, counts, sums);
        if (walker.has_gate()) {
          pull_back_gate<U * V>(arrays.epilogue, sums, gates, cotangents, dgate);
          own(outputs.in(arrays.dgate)).template store<U>(step, dgate);
        }
        pull_back<U * V>(arrays.epilogue, sums, cotangents);
      }
      if (step < item.steps) totals.add(walker, masked, counts, cotangents);
      if (wants_inputs) {
        walker.scatter(item, step, masked, counts, cotangents, scattered);
        if constexpr (!kIsLean) {
          walker.prologue.template pull_back<U * V>(
              late_x, late_gate, scattered, [&](const float* dgate) {
                own(inputs.in(arrays.dinput_gate)).template store<U>(step - H, dgate);
              });
        }
        if (arrays.residual.data) {
          JAX_OPS_UNROLL
          for (int i = 0; i < U * V; ++i) scattered[i] += late_residual[i];
        }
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
         index += plan.parts * walker.rows)
      walk(walker, walker.item(index), totals);
    totals.store(walker);
    if constexpr (!kIsLean)
      walker.prologue.store_totals(walker.part, walker.row, walker.rows, 1 << plan.lane_bits);
  }
};

}  // namespace jax_ops::depthwise::register_window
