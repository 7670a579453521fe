#pragma once

#include "ops/depthwise/slide.cuh"

namespace jax_ops::depthwise {

template <typename T, int kShape>
struct SlideForward {
  using Lane = Slider<T, kShape>;
  static constexpr int kThreads = kSlideThreads, kMinBlocks = Lane::kPlaces <= 17 ? 4 : 2;

  Convolution conv;
  SlidePlan plan;
  Arrays arrays;

  JAX_OPS_DEVICE void operator()() const {
    Lane lane(conv, plan, arrays);
    const T* x = lane.operand(arrays.x, conv.length);
    T* y = lane.result(arrays.y, conv.out_length);
    lane.run([&](typename Lane::Slot slot) { return lane.inputs(slot).load(x); },
             [&](typename Lane::Slot slot, const Pack<T, kSpan>& own) {
               float window[Lane::kWindow], sums[Lane::kOutputs];
               lane.read_window(slot, own, window);
               typename Lane::Counts counts{};
               bool masked = false;
               if (!JAX_OPS_LIKELY(!lane.has_taps()))
                 masked = lane.any_short(slot, counts = lane.count_taps(slot));
               lane.convolve(window, masked, counts, sums);
               activate<Lane::kOutputs>(conv.activation, sums);
               lane.outputs(slot).store(y, sums, lane.owner);
             });
  }
};

}  // namespace jax_ops::depthwise
