#pragma once

#include "ops/depthwise/general.cuh"

namespace jax_ops::depthwise {

template <typename T>
struct GeneralForward {
  static constexpr int kThreads = kGeneralThreads, kMinBlocks = sizeof(T) == 8 ? 2 : 4;
  static constexpr int N = kGeneralPositions;

  Convolution conv;
  GeneralPlan plan;
  Arrays arrays;

  JAX_OPS_DEVICE void operator()() const {
    const GeneralThread<T> me(conv, plan, arrays);
    const auto [row, tile] = plan.position_tiles.divide(me.part);
    const int64_t output = tile * N * me.spacing + me.local_position;
    if (me.channel >= conv.out_channels || output >= conv.out_length) return;
    Accumulator<T> sums[N];
    me.convolve(row, plan.multiplier.quotient(me.channel), me.channel, output, sums);
    activate<N>(conv.activation, sums);
    const auto y = signal_of(static_cast<T*>(arrays.y), conv, me.group * conv.batch + row,
                             me.channel, conv.out_channels, conv.out_length);
    me.scatter(y, output, conv.out_length, sums);
  }
};

}  // namespace jax_ops::depthwise
