// The tiled backward kernel's way with few taps: all gradients from one reading of x and dy.
#pragma once

#include "ops/conv/depthwise/tiled/block.cuh"

namespace jax_ops::depthwise::tiled {

// A thread walks along one phase of one channel of x, which has M outs and up to N taps in that
// phase. Each input meets the last N cotangents of each out, both for dx and for dweight.
template <typename T, bool kChannelsLast, int N, int M>
class TiledSlice {
  using Block = TiledBlock<T, kChannelsLast>;
  using Signal = typename Block::Signal;
  static constexpr int kSteps = 4;
  static_assert(M * (N + 1) <= kTiledTotals);

 public:
  // `first` counts from the tile's first output.
  JAX_OPS_DEVICE TiledSlice(const Block& block, typename Block::Task task, int first,
                            const Signal& x, const Signal& dy, const Signal& dx)
      : x_(x.at(task.channel, first * int(block.conv.stride) + task.phase, block.conv.stride)),
        dx_(dx.at(task.channel, first * int(block.conv.stride) + task.phase, block.conv.stride)),
        out_length_(block.conv.out_length),
        has_last_tap_(task.phase < block.plan.full_phases) {
    JAX_OPS_UNROLL
    for (int m = 0; m < M; ++m) {
      dy_[m] = dy.at(task.channel * M + m, first, 1);
      const float* weights = block.weights(task.channel * M + m, task.phase);
      JAX_OPS_UNROLL
      for (int tap = 0; tap < N; ++tap) {
        weights_[m][tap] = weights[tap];
        if (tap < N - 1) cotangents_[m][tap] = dy_[m][tap];
      }
      dy_[m].skip(N - 1);
    }
  }

  // These count from the row's first output.
  JAX_OPS_DEVICE void walk(int output, int end, TiledTotals& totals) {
    JAX_OPS_ROLLED
    for (; output < least(end, N - 1); ++output) advance<1>(output, totals);
    JAX_OPS_ROLLED
    for (; output + kSteps <= least(end, out_length_); output += kSteps)
      advance<kSteps>(output, totals);
    JAX_OPS_ROLLED
    for (; output < end; ++output) advance<1>(output, totals);
  }

 private:
  // Single steps may reach outside dy. They skip what does, since zero times a NaN in x is a NaN.
  template <int U>
  JAX_OPS_DEVICE void advance(int output, TiledTotals& totals) {
    float inputs[U], sums[U] = {};
    JAX_OPS_UNROLL
    for (int u = 0; u < U; ++u) inputs[u] = x_[u];
    JAX_OPS_UNROLL
    for (int m = 0; m < M; ++m) {
      float* const newest = cotangents_[m] + N - 1;
      JAX_OPS_UNROLL
      for (int u = 0; u < U; ++u) {
        totals[bias_total(m)] += newest[u] = dy_[m][u];
        JAX_OPS_UNROLL
        for (int tap = 0; tap < N; ++tap) {
          if (tap < N - 1 || has_last_tap_) sums[u] += weights_[m][tap] * newest[u - tap];
          if (U > 1 || unsigned(output - tap) < unsigned(out_length_))
            totals[m * N + tap] += inputs[u] * newest[u - tap];
        }
      }
      JAX_OPS_UNROLL
      for (int i = 0; i < N - 1; ++i) cotangents_[m][i] = cotangents_[m][i + U];
      dy_[m].skip(U);
    }
    dx_.write(sums);
    x_.skip(U), dx_.skip(U);
  }

  Strided<T> x_, dx_, dy_[M];
  float weights_[M][N], cotangents_[M][N - 1 + kSteps];
  int out_length_;
  bool has_last_tap_;
};

}  // namespace jax_ops::depthwise::tiled
