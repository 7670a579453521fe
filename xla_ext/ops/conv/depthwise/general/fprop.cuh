#pragma once

#include "ops/conv/depthwise/general/thread.cuh"

namespace jax_ops::depthwise::general {

template <typename T>
struct FpropKernel {
  static constexpr int kThreads = kBlockThreads, kMinBlocks = sizeof(T) == 8 ? 2 : 4;
  static constexpr int N = kPositions;

  Convolution conv;
  Plan plan;
  Arrays arrays;

  JAX_OPS_DEVICE void operator()() const {
    const GeneralThread<T> me(conv, plan, arrays);
    const auto [row, tile] = plan.position_tiles.divide(me.part);
    const int64_t output = tile * N * me.spacing + me.local_position;
    if (me.channel >= conv.out_channels || output >= conv.out_length) return;
    Accumulator<T> sums[N];
    me.convolve(row, plan.multiplier.quotient(me.channel), me.channel, output, sums);
    activate<N>(conv.activation, sums);
    const auto y = signal_of(static_cast<T*>(arrays.y), conv, me.instance * conv.batch + row,
                             me.channel, conv.out_channels, conv.out_length);
    me.scatter(y, output, conv.out_length, sums);
  }
};

}  // namespace jax_ops::depthwise::general
