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
    const auto store = from_registers<T, 1>([&](T* y, auto visit) {
      me.template each<N>(signal_of(y, conv, me.instance * conv.batch + row, me.channel,
                                    conv.out_channels, conv.out_length),
                          output, conv.out_length, visit);
    });
    finish<N>(arrays.epilogue, sums, store, arrays.y);
  }
};

}  // namespace jax_ops::depthwise::general
