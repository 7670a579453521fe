#pragma once

#include "ops/conv/depthwise/warp_shuffle/lane.cuh"

namespace jax_ops::depthwise::warp_shuffle {

// A lane takes its own outputs back through the activation, multiplies them into its window of x
// for dweight, and then gathers its neighbours' for dx.
template <typename T, int kShape>
struct BackwardKernel {
  using Lane = ShuffleLane<T, kShape>;
  using Slot = typename Lane::Slot;
  static constexpr int kLeft = Lane::kLeft, kRight = Lane::kRight, kStride = Lane::kStride;
  static constexpr int kPlaces = Lane::kPlaces, kOutputs = Lane::kOutputs;
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kMinBlocks = kPlaces <= 9 && kIsHalf<T> ? 3 : kPlaces <= 17 ? 2 : 1;

  Convolution conv;
  Plan plan;
  Arrays arrays;

  struct Loaded {
    Pack<T, kSpan> x;
    Pack<T, kOutputs> dy;
    typename Lane::Counts counts;
  };

  JAX_OPS_DEVICE void store_input_gradient(const Lane& lane, Slot slot, T* dx, bool masked,
                                           const typename Lane::Counts& own_counts,
                                           const float (&own)[kOutputs]) const {
    const auto cotangents =
        with_neighbours<kRight / kStride, kLeft / kStride>(Pack<float, kOutputs>::of(own));
    Pack<uint8_t, kRight + kOutputs + kLeft> counts{};
    if (masked) counts = with_neighbours<kRight, kLeft>(own_counts);
    float sums[kSpan];
    JAX_OPS_UNROLL
    for (int i = 0; i < kSpan; ++i) sums[i] = arrays.x.data ? 0 : lane.bias;
    const auto source = [](int place, int i) { return i - place + kLeft + kRight; };
    lane.template each_tap<kSpan>(
        masked, counts, [&](int place, int i) { return source(place, i) / kStride; },
        [&](int place, int i) {
          if (source(place, i) % kStride != 0) return;
          sums[i] += lane.weights[place] * cotangents[source(place, i) / kStride];
        });
    lane.inputs(slot).store(dx, sums, lane.owner && arrays.dx);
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
    const bool activated = !arrays.epilogue.is_bare();
    const bool wants_weights = arrays.sums.of[0].data;
    float totals[kPlaces + 1] = {};

    const bool counted = lane.has_taps() || (Lane::kIrregular && conv.length % kSpan != 0);
    const auto load = [&](Slot slot) {
      return Loaded{lane.inputs(slot).load(x, activated || wants_weights),
                    lane.outputs(slot).load(dy),
                    counted ? lane.count_taps(slot) : typename Lane::Counts{}};
    };
    lane.run(load, [&](Slot slot, const Loaded& loaded) {
      float window[Lane::kWindow], cotangents[kOutputs];
      lane.read_window(slot, loaded.x, window);
      JAX_OPS_UNROLL
      for (int u = 0; u < kOutputs; ++u) cotangents[u] = loaded.dy[u];
      const auto outputs = lane.outputs(slot);
      const auto& counts = loaded.counts;
      const bool masked = counted && lane.any_short(slot, counts);
      if (activated) {
        float sums[kOutputs];
        lane.convolve(window, masked, counts, sums);
        // Where there is no output, the window may hold a NaN that nothing should see.
        if (!outputs.whole()) {
          JAX_OPS_UNROLL
          for (int u = 0; u < kOutputs; ++u)
            sums[u] = Lane::kIrregular && outputs.first <= u && u < outputs.last ? sums[u] : 0;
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
      if (arrays.dx || arrays.dstate) {
        store_input_gradient(lane, slot, dx, masked && lane.has_taps(), counts, cotangents);
      }
    });
    lane.store_gradients(totals);
  }
};

}  // namespace jax_ops::depthwise::warp_shuffle
