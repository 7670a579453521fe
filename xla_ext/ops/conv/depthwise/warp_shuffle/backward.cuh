#pragma once

#include "ops/conv/depthwise/warp_shuffle/lane.cuh"
#include "ops/conv/finite.cuh"

namespace jax_ops::depthwise::warp_shuffle {

// A lane takes its own outputs back through the activation, multiplies them into its window of x
// for dweight, and then gathers its neighbours' for dx.
template <typename T, int kShape, bool kFused>
struct BackwardKernel {
  using Lane = ShuffleLane<T, kShape>;
  using Slot = typename Lane::Slot;
  static constexpr int kLeft = Lane::kLeft, kRight = Lane::kRight, kStride = Lane::kStride;
  static constexpr int kPlaces = Lane::kPlaces, kOutputs = Lane::kOutputs;
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kMinBlocks = kWindowShapes[kShape].backward_blocks(sizeof(T), kFused);

  Convolution conv;
  Plan plan;
  ArraysOf<kFused> arrays;

  struct Loaded {
    Pack<T, kSpan> x;
    Pack<T, kOutputs> dy;
    typename Lane::Counts counts;
    Pack<T, kSpan> input_gate, residual;
    Pack<T, kOutputs> gate;
  };

  // Also stores the state's gradient.
  JAX_OPS_DEVICE void gather_input_gradient(const Lane& lane, Slot slot, bool masked,
                                            const typename Lane::Counts& own_counts,
                                            const float (&own)[kOutputs],
                                            float (&sums)[kSpan]) const {
    const auto cotangents =
        with_neighbours<kRight / kStride, kLeft / kStride>(Pack<float, kOutputs>::of(own));
    Pack<uint8_t, kRight + kOutputs + kLeft> counts{};
    if (masked) counts = with_neighbours<kRight, kLeft>(own_counts);
    JAX_OPS_UNROLL
    for (int i = 0; i < kSpan; ++i) sums[i] = arrays.x.data ? 0 : lane.bias;
    const auto source = [](int place, int i) { return i - place + kLeft + kRight; };
    lane.template each_tap<kSpan>(
        masked, counts, [&](int place, int i) { return source(place, i) / kStride; },
        [&](int place, int i) {
          if (source(place, i) % kStride != 0) return;
          sums[i] += lane.weights[place] * cotangents[source(place, i) / kStride];
        });
    if (Lane::kIrregular && !JAX_OPS_LIKELY(!arrays.dstate || !lane.owner || slot.position >= 0)) {
      const auto at = lane.state(slot);
      Pack<T, kSpan>::of(sums).store_each(lane.result(arrays.dstate, conv.pad) + at.offset,
                                          at.first, at.last);
    }
  }

  JAX_OPS_DEVICE void operator()() const {
    Lane lane(conv, plan, arrays);
    const T *x = lane.operand(arrays.x, conv.length),
            *dy = lane.operand(arrays.dy, conv.out_length);
    T* dx = lane.result(arrays.dx, conv.length);
    PrologueOf<T, kFused> prologue(conv, arrays, lane.instance, lane.channel_tile);
    bool recomputes = !arrays.epilogue.is_bare(), wants_inputs = arrays.dx || arrays.dstate;
    Signal signal{}, part{}, dinput{};
    if constexpr (kFused) {
      recomputes |= arrays.gate.data != nullptr, wants_inputs = arrays.wants_inputs();
      signal = lane.channel_of(arrays.input), dinput = lane.channel_of(arrays.dinput);
      part = lane.channel_of(arrays.part_of(lane.channel_tile));
    }
    const bool wants_weights = arrays.sums.of[0].data;
    float totals[kPlaces + 1] = {};

    const auto load = [&](Slot slot) {
      const auto counts = lane.has_taps() ? lane.count_taps(slot) : typename Lane::Counts{};
      if constexpr (kFused) {
        const auto input = [&](const Signal& array) {
          return lane.load(array, slot, lane.inputs(slot));
        };
        const auto output = [&](const Signal& array) {
          return lane.load(array, slot, lane.outputs(slot));
        };
        return Loaded{input(signal),          output(part),       counts, input(arrays.input_gate),
                      input(arrays.residual), output(arrays.gate)};
      } else {
        return Loaded{lane.inputs(slot).load(x, recomputes || wants_weights),
                      lane.outputs(slot).load(dy), counts};
      }
    };
    lane.run(load, [&](Slot slot, const Loaded& loaded) {
      float window[Lane::kWindow], cotangents[kOutputs];
      const auto inputs = lane.inputs(slot);
      Pack<T, kSpan> convolved = kFused ? loaded.x : inputs.trimmed(loaded.x);
      if constexpr (kFused)
        convolved = prologue.template apply<kSpan>(loaded.x, loaded.input_gate,
                                                   [&](int) { return inputs.whole(); });
      lane.read_window(slot, convolved, window);
      const auto outputs = lane.outputs(slot);
      const auto own_dy = kFused ? loaded.dy : outputs.trimmed(loaded.dy);
      JAX_OPS_UNROLL
      for (int u = 0; u < kOutputs; ++u) cotangents[u] = own_dy[u];
      auto counts = loaded.counts;
      bool masked = lane.has_taps() && lane.any_short(slot, counts);
      if (Lane::kIrregular && !kFused && !lane.has_taps() && conv.length % kSpan != 0) {
        const float zero = zero_if_finite<kSpan>([&](int i) { return window[kLeft + i]; });
        masked = device::any_lane(zero != 0);
        if (!JAX_OPS_LIKELY(!masked)) counts = lane.count_taps(slot);
      }
      if constexpr (kFused) lane.store(arrays.dresidual, slot, outputs, cotangents);
      if (recomputes) {
        float sums[kOutputs];
        lane.convolve(window, masked, counts, sums);
        // Where there is no output, the window may hold a NaN that nothing should see.
        if (!outputs.whole()) {
          JAX_OPS_UNROLL
          for (int u = 0; u < kOutputs; ++u)
            sums[u] = Lane::kIrregular && outputs.first <= u && u < outputs.last ? sums[u] : 0;
        }
        if constexpr (kFused) {
          float dgate[kOutputs];
          if (arrays.gate.data)
            pull_back_gate<kOutputs>(arrays.epilogue, sums, loaded.gate, cotangents, dgate),
                lane.store(arrays.dgate, slot, outputs, dgate);
        }
        pull_back<kOutputs>(arrays.epilogue, sums, cotangents);
      }
      if (lane.owner && !outputs.empty()) {
        JAX_OPS_UNROLL
        for (int u = 0; u < kOutputs; ++u) totals[kPlaces] += cotangents[u];
        if (wants_weights) {
          lane.template each_tap<kOutputs>(
              masked, counts, [](int, int u) { return u; },
              [&](int place, int u) {
                totals[place] += cotangents[u] * window[u * kStride + place];
              });
        }
      }
      if (!wants_inputs) return;
      float sums[kSpan];
      gather_input_gradient(lane, slot, masked && lane.has_taps(), counts, cotangents, sums);
      if constexpr (kFused) {
        if (!lane.owner || !inputs.whole()) return;
        prologue.template pull_back<kSpan>(
            loaded.x, loaded.input_gate, sums,
            [&](const float* dgate) { lane.store(arrays.dinput_gate, slot, inputs, dgate); });
        JAX_OPS_UNROLL
        for (int i = 0; i < kSpan; ++i) sums[i] += loaded.residual[i];
        lane.store(dinput, slot, inputs, sums);
      } else {
        inputs.store(dx, sums, lane.owner && arrays.dx);
      }
    });
    lane.store_gradients(totals);
    if constexpr (kFused)
      prologue.store_totals(lane.part, device::thread_index(), device::thread_count(), 1);
  }
};

}  // namespace jax_ops::depthwise::warp_shuffle
