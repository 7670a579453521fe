#pragma once

#include "ops/conv/depthwise/general/thread.cuh"
#include "ops/reduce/team.cuh"

namespace jax_ops::depthwise::general {

// The backward pass of a few taps at stride 1, for a bare epilogue. A thread owns inputs and loads
// each tap's cotangents, mostly from L1. Its sums stay in registers, so no tile needs a barrier.
template <typename T>
struct MirroredKernel {
  static constexpr int kThreads = kBlockThreads, kMinBlocks = 2, N = kPositions;
  using Acc = Accumulator<T>;
  using Thread = GeneralThread<T>;

  Convolution conv;
  Plan plan;
  Arrays arrays;

  // totals[kSummedTaps] is the bias's.
  JAX_OPS_DEVICE void add_tile(const Thread& me, int64_t row, int64_t position,
                               Acc (&totals)[kSummedTaps + 1]) const {
    const auto dy = line_of(arrays.dy.of<T>(me.instance), conv, row, me.channel, conv.channels,
                            conv.out_length);
    Pack<T, 1> inputs[N] = {}, cotangents[N];
    if (arrays.sums.of[0].data) me.gather_inputs(row, me.channel, position, me.spacing, inputs);
    me.gather(dy, position, me.spacing, conv.out_length, cotangents);
    const Acc offset = arrays.x.data ? 0 : me.bias(me.channel);
    Acc dx[N];
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i) dx[i] = offset, totals[kSummedTaps] += cotangents[i][0];
    int64_t output = position + conv.pad;
    JAX_OPS_ROLLED
    for (int tap = 0; tap < conv.width; ++tap, output -= conv.dilation) {
      me.gather(dy, output, me.spacing, conv.out_length, cotangents);
      const Acc weight = me.weight(me.channel, tap);
      // Where there is no output, a NaN in x must meet nothing.
      const int first = clamped(-output, 0, N * me.spacing),
                end = clamped(conv.out_length - output, 0, N * me.spacing);
      Acc total = 0;
      JAX_OPS_UNROLL
      for (int i = 0; i < N; ++i) {
        dx[i] += weight * cotangents[i][0];
        if (first <= i * me.spacing && i * me.spacing < end)
          total += inputs[i][0] * cotangents[i][0];
      }
      JAX_OPS_UNROLL
      for (int k = 0; k < kSummedTaps; ++k) {
        if (k == tap) totals[k] += total;
      }
    }
    if (!arrays.dx) return;
    me.scatter(line_of(static_cast<T*>(arrays.dx), conv, me.instance * conv.batch + row, me.channel,
                       conv.channels, conv.length),
               position, conv.length, dx);
  }

  JAX_OPS_DEVICE void operator()() const {
    const Thread me(conv, plan, arrays);
    const bool live = me.channel < conv.channels;
    Acc totals[kSummedTaps + 1] = {};
    JAX_OPS_ROLLED
    for (int64_t item = me.part; live && item < plan.items; item += plan.parts) {
      const auto [row, index] = plan.position_tiles.divide(item);
      add_tile(me, row, index * N * me.spacing + me.local_position, totals);
    }
    reduce::sum_rows(totals, me.local_position, me.spacing,
                     conv.channels_last ? 1 << plan.channel_bits : 1);
    if (!live || me.local_position != 0) return;
    const int64_t channel = me.instance * conv.channels + me.channel;
    const auto& [dweight, dbias] = arrays.sums.of;
    JAX_OPS_UNROLL
    for (int k = 0; k < kSummedTaps; ++k) {
      if (dweight.data && k < conv.width)
        reduce::store_sum(dweight, me.part, channel * conv.width + k, totals[k]);
    }
    if (dbias.data) reduce::store_sum(dbias, me.part, channel, totals[kSummedTaps]);
  }
};

}  // namespace jax_ops::depthwise::general
