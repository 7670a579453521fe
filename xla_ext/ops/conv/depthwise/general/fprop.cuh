#pragma once

#include "ops/conv/depthwise/general/thread.cuh"

namespace jax_ops::depthwise::general {

template <typename T, bool kFused>
struct FpropKernel {
  static constexpr int kThreads = kBlockThreads, kMinBlocks = sizeof(T) == 8 || kFused ? 2 : 4;
  static constexpr int N = kPositions;

  Convolution conv;
  Plan plan;
  ArraysOf<kFused> arrays;

  JAX_OPS_DEVICE void operator()() const {
    const GeneralThread<T, kFused> me(conv, plan, arrays);
    const auto [row, tile] = plan.position_tiles.divide(me.part);
    const int64_t output = tile * N * me.spacing + me.local_position;
    if (me.channel >= conv.out_channels || output >= conv.out_length) return;
    Accumulator<T> sums[N];
    me.convolve(row, plan.multiplier.quotient(me.channel), me.channel, output, sums);
    const auto store = [&](Line<T> y) {
      return from_registers<T, 1>(
          [&, y](T*, auto visit) { me.template each<N>(y, output, conv.out_length, visit); });
    };
    if constexpr (kFused) {
      const SourceValues<Packs<T, 1, N>> sources{
          me.template gather<N>(arrays.gate, row, me.channel, output, me.spacing),
          me.template gather<N>(arrays.residual, row, me.channel, output, me.spacing)};
      finish<N>(arrays.epilogue, arrays.sources(), sources, sums,
                store(me.line_in(arrays.part_of(me.channel), row, me.channel)), nullptr);
    } else {
      finish<N>(arrays.epilogue, sums,
                store(line_of(static_cast<T*>(arrays.y), conv, me.instance * conv.batch + row,
                              me.channel, conv.out_channels, conv.out_length)),
                nullptr);
    }
  }
};

}  // namespace jax_ops::depthwise::general
