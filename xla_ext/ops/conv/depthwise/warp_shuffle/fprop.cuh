#pragma once

#include "ops/conv/depthwise/warp_shuffle/lane.cuh"

namespace jax_ops::depthwise::warp_shuffle {

template <typename T, int kShape, bool kFused>
struct FpropKernel {
  using Lane = ShuffleLane<T, kShape>;
  static constexpr int kThreads = kBlockThreads, kMinBlocks = Lane::kPlaces <= 17 ? 4 - kFused : 2;

  Convolution conv;
  Plan plan;
  ArraysOf<kFused> arrays;

  JAX_OPS_DEVICE void operator()() const {
    Lane lane(conv, plan, arrays);
    const T* x = lane.operand(arrays.x, conv.length);
    T* y = lane.result(arrays.y, conv.out_length);
    const PrologueOf<T, kFused> prologue(conv, arrays, lane.instance, lane.channel_tile);
    Signal input{}, part{};
    if constexpr (kFused)
      input = lane.channel_of(arrays.input),
      part = lane.channel_of(arrays.part_of(lane.channel_tile));
    struct Loaded {
      typename Lane::Counts counts;
      Pack<T, kSpan> x, input_gate;
      SourceValues<Pack<T, Lane::kOutputs>> sources;
    };
    const auto load = [&](typename Lane::Slot slot) {
      Loaded loaded{};
      if constexpr (kFused) {
        loaded.x = lane.load(input, slot, lane.inputs(slot));
        loaded.input_gate = lane.load(arrays.input_gate, slot, lane.inputs(slot));
        loaded.sources = {lane.load(arrays.gate, slot, lane.outputs(slot)),
                          lane.load(arrays.residual, slot, lane.outputs(slot))};
      } else {
        loaded.x = lane.inputs(slot).load(x);
      }
      if (lane.has_taps()) loaded.counts = lane.count_taps(slot);
      return loaded;
    };
    lane.run(load, [&](typename Lane::Slot slot, const Loaded& loaded) {
      float window[Lane::kWindow], sums[Lane::kOutputs];
      Pack<T, kSpan> u = kFused ? loaded.x : lane.inputs(slot).trimmed(loaded.x);
      if constexpr (kFused)
        u = prologue.template apply<kSpan>(u, loaded.input_gate,
                                           [&](int) { return lane.inputs(slot).whole(); });
      lane.read_window(slot, u, window);
      const auto& counts = loaded.counts;
      const bool masked = lane.has_taps() && lane.any_short(slot, counts);
      lane.convolve(window, masked, counts, sums);
      if constexpr (kFused) {
        const auto store = [&](void*, const float* values) {
          lane.store(part, slot, lane.outputs(slot), values);
        };
        finish<Lane::kOutputs>(arrays.epilogue, arrays.sources(), loaded.sources, sums, store,
                               nullptr);
      } else {
        const auto store = [&](void* array, const float* values) {
          lane.outputs(slot).store(static_cast<T*>(array), values, lane.owner);
        };
        finish<Lane::kOutputs>(arrays.epilogue, sums, store, y);
      }
    });
  }
};

}  // namespace jax_ops::depthwise::warp_shuffle
