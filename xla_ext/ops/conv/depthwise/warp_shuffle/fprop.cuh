#pragma once

#include "ops/conv/depthwise/warp_shuffle/lane.cuh"

namespace jax_ops::depthwise::warp_shuffle {

template <typename T, int kShape>
struct FpropKernel {
  using Lane = ShuffleLane<T, kShape>;
  static constexpr int kThreads = kBlockThreads, kMinBlocks = Lane::kPlaces <= 17 ? 4 : 2;

  Convolution conv;
  Plan plan;
  Arrays arrays;

  JAX_OPS_DEVICE void operator()() const {
    Lane lane(conv, plan, arrays);
    const T* x = lane.operand(arrays.x, conv.length);
    T* y = lane.result(arrays.y, conv.out_length);
    struct Loaded {
      Pack<T, kSpan> x;
      typename Lane::Counts counts;
    };
    const auto load = [&](typename Lane::Slot slot) {
      return Loaded{lane.inputs(slot).load(x),
                    lane.has_taps() ? lane.count_taps(slot) : typename Lane::Counts{}};
    };
    lane.run(load, [&](typename Lane::Slot slot, const Loaded& loaded) {
      float window[Lane::kWindow], sums[Lane::kOutputs];
      lane.read_window(slot, loaded.x, window);
      const auto& counts = loaded.counts;
      const bool masked = lane.has_taps() && lane.any_short(slot, counts);
      lane.convolve(window, masked, counts, sums);
      const auto store = [&](void* array, const float* values) {
        lane.outputs(slot).store(static_cast<T*>(array), values, lane.owner);
      };
      finish<Lane::kOutputs>(arrays.epilogue, sums, store, y);
    });
  }
};

}  // namespace jax_ops::depthwise::warp_shuffle
