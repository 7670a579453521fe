#pragma once

#include <cmath>

#include "ops/random/philox.cuh"

namespace jax_ops::random {

// Also the backward pass, with the cotangent as x. A thread starts all of its loads and then
// draws while they are in flight.
template <typename In, typename Out>
struct Dropout {
  static constexpr int kThreads = random::kThreads, kMinBlocks = sizeof(Out) == 8               ? 2
                                                                 : sizeof(In) + sizeof(Out) > 4 ? 3
                                                                                                : 4;
  static constexpr int N = kDropoutChunk;
  using V = Value<In>;

  Plan plan;
  DropoutArrays arrays;
  Draws draws;

  JAX_OPS_DEVICE void operator()() const {
    const Share<N> share(plan);
    if (share.group >= plan.groups) return;
    const In* x = static_cast<const In*>(arrays.x) + share.group * arrays.x_stride;
    const Out* residual = static_cast<const Out*>(arrays.residual);

    int counts[kDropoutChunks];
    Pack<In, N> inputs[kDropoutChunks] = {};
    Pack<Out, N> residuals[kDropoutChunks] = {};
    JAX_OPS_UNROLL
    for (int c = 0; c < kDropoutChunks; ++c) {
      const int64_t element = share.first + c * share.step;
      counts[c] = c < plan.chunks ? pack_count<N>(plan.elements - element) : 0;
      if (counts[c] == 0) continue;
      inputs[c] = load_chunk<N>(x + element, counts[c]);
      if (!residual) continue;
      residuals[c] =
          load_chunk<N>(residual + share.group * arrays.residual_stride + element, counts[c]);
    }

    const Philox<uint16_t, kDropoutTag> stream(draws, share.group);
    V rate = arrays.rate
                 ? load_value(static_cast<const V*>(arrays.rate) + share.group * arrays.rate_stride)
                 : static_cast<V>(arrays.constant_rate);
    rate = rate > 0 ? least<V>(rate, 1) : 0;
    const V scale = 1 / (1 - rate);
    const uint32_t threshold = static_cast<uint32_t>(rintf(static_cast<float>(rate) * 65536.f));

    JAX_OPS_UNROLL
    for (int c = 0; c < kDropoutChunks; ++c) {
      if (counts[c] == 0) continue;
      const int64_t element = share.first + c * share.step;
      const auto drawn = stream.draw(element, counts[c]);
      V values[N];
      JAX_OPS_UNROLL
      for (int i = 0; i < N; ++i) values[i] = drawn.bits(i) >= threshold ? inputs[c][i] * scale : 0;
      if (residual) {
        JAX_OPS_UNROLL
        for (int i = 0; i < N; ++i) values[i] += residuals[c][i];
      }
      const int64_t index = share.group * plan.elements + element;
      store_chunk(static_cast<Out*>(arrays.y) + index, counts[c], Pack<Out, N>::of(values));
      if (arrays.mask) {
        Pack<uint8_t, N> kept{};
        JAX_OPS_UNROLL
        for (int i = 0; i < N; ++i) kept.set_bits(i, drawn.bits(i) >= threshold);
        store_chunk(arrays.mask + index, counts[c], kept);
      }
    }
  }
};

}  // namespace jax_ops::random
