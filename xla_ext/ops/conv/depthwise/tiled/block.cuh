// What the tiled forward and backward kernels share.
#pragma once

#include "ops/conv/depthwise/common/block.cuh"
#include "ops/conv/depthwise/tiled/window.cuh"

namespace jax_ops::depthwise::tiled {

// Adds factors[j] * signal[i + j] to sums[i], for each j below `count` and no other, and the
// factors to `total`. The signal passes through a ring of registers, so a step reads one element
// and one factor for N products.
template <int N, typename T, typename Factor>
JAX_OPS_DEVICE void correlate(Strided<T> signal, Strided<Factor> factors, int count, float* sums,
                              float& total) {
  float ring[N];
  JAX_OPS_UNROLL
  for (int i = 0; i < N - 1; ++i) ring[i] = signal[i];
  signal.skip(N - 1);
  const auto step = [&](int j) {
    ring[(j + N - 1) % N] = signal[j];
    const float factor = factors[j];
    total += factor;
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i) sums[i] += factor * ring[(i + j) % N];
  };
  JAX_OPS_ROLLED
  for (; count >= N; count -= N, signal.skip(N), factors.skip(N)) {
    JAX_OPS_UNROLL
    for (int j = 0; j < N; ++j) step(j);
  }
  JAX_OPS_UNROLL
  for (int j = 0; j < N - 1; ++j) {
    if (j >= count) break;
    step(j);
  }
}

// A thread's sums: those of its taps from the first on, and those of its biases from the last back.
using TiledTotals = float[kTiledTotals];
JAX_OPS_DEVICE constexpr int bias_total(int out) { return kManyTaps - out; }

template <typename T, bool kChannelsLast>
struct TiledBlock : Block {
  using Signal = Window<T, kChannelsLast>;
  static constexpr int kRun = tiled_run(sizeof(T));

  struct Tile {
    int row, output;
  };

  struct Task {
    int channel, phase, piece;
  };

  const Plan& plan;
  int first_channel, first_out;
  int channels, outs;  // of the tile's, those that exist

  JAX_OPS_DEVICE TiledBlock(const Convolution& conv, const Plan& plan, const Arrays& arrays)
      : Block(conv, plan, arrays), plan(plan), first_channel(channel_tile * plan.channels) {
    channels = least(plan.channels, int(conv.channels) - first_channel);
    first_out = first_channel * plan.multiplier.divisor();
    outs = channels * plan.multiplier.divisor();
  }

  JAX_OPS_DEVICE Tile tile(int index) const {
    const auto [row, in_row] = plan.tiles_per_row.divide(index);
    return {row, plan.origin + in_row * plan.outputs};
  }

  JAX_OPS_DEVICE Task task(const TiledTasks& tasks, int index) const {
    const auto [rest, fast] = tasks.fastest.divide(index);
    const auto [slow, phase] = tasks.phases.divide(rest);
    return kChannelsLast ? Task{fast, phase, slow} : Task{slow, phase, fast};
  }

  // A window of x or dx, from the first input of the tile's first output.
  JAX_OPS_DEVICE Signal inputs(const TiledWindow& shape, Tile tile, bool grouped) const {
    return Signal(shape, (grouped ? instance : 0) * conv.batch + tile.row, first_channel,
                  tile.output * int(conv.stride) - int(conv.pad), conv.channels, conv.length);
  }

  // The window of y or dy, which ends with the tile's last output.
  JAX_OPS_DEVICE Signal outputs(Tile tile, bool grouped) const {
    return Signal(plan.y, (grouped ? instance : 0) * conv.batch + tile.row, first_out,
                  tile.output - halo(), conv.out_channels, conv.out_length);
  }

  JAX_OPS_DEVICE int halo() const { return plan.y.positions - plan.outputs; }

  JAX_OPS_DEVICE float* weights(int out, int phase) const {
    return device::shared<float>() + (out * plan.weight_pitch + phase * plan.phase_taps);
  }

  JAX_OPS_DEVICE float& bias(int out) const { return *weights(out, conv.stride); }

  JAX_OPS_DEVICE void stage_parameters(bool biased) const {
    constexpr int kBatch = 4;
    const int count = outs * int(conv.width), threads = device::thread_count();
    JAX_OPS_ROLLED
    for (int i = device::thread_index() * kBatch; i < count; i += threads * kBatch) {
      float values[kBatch];
      JAX_OPS_UNROLL
      for (int j = 0; j < kBatch; ++j) values[j] = weight(first_out, least(i + j, count - 1));
      JAX_OPS_UNROLL
      for (int j = 0; j < kBatch; ++j) {
        const auto [out, tap] = plan.width.divide(i + j);
        const auto [in_phase, phase] = plan.stride.divide(tap);
        if (i + j < count) weights(out, phase)[in_phase] = values[j];
      }
    }
    // From the last thread down, since the first ones wait for edges and weights.
    JAX_OPS_ROLLED
    for (int out = threads - 1 - device::thread_index(); out < outs; out += threads)
      bias(out) = biased ? load_bias<float>(arrays.epilogue, instance, first_out + out) : 0;
  }

  // Applies one phase of an output channel's weights.
  JAX_OPS_DEVICE void filter(Strided<T> signal, int out, int phase, float (&sums)[kRun]) const {
    float unused = 0;
    correlate<kRun>(signal, Strided<float>{weights(out, phase), 1},
                    plan.phase_taps - (phase >= plan.full_phases), sums, unused);
  }
};

}  // namespace jax_ops::depthwise::tiled
