#pragma once

#include "ops/conv/dense/general/plan.h"
#include "ops/conv/epilogue.cuh"
#include "ops/reduce/team.cuh"

namespace jax_ops::dense::general {

inline constexpr int kBlockThreads = 256, kOuts = 4;

JAX_OPS_DEVICE int64_t grid_thread() {
  return int64_t{device::block_index()} * kBlockThreads + device::thread_index();
}

// An element as it is multiplied. Only dy has a `pullback`.
template <typename T>
JAX_OPS_DEVICE Value<T> load_factor(const Signal& signal, int64_t offset,
                                    const Activation& prologue, const Pullback& pullback) {
  Value<T> value = load_value(static_cast<const T*>(signal.data) + offset);
  if (JAX_OPS_LIKELY(!prologue && !pullback)) return value;
  activate<1>(prologue, &value);
  if (pullback) {
    pull_back<1>(pullback.activation,
                 Pack<T, 1>::load(static_cast<const T*>(pullback.preactivation) + offset), &value);
  }
  return Pack<T, 1>::of(&value)[0];
}

// A thread makes a few outs of one window and phase.
template <typename T>
struct FpropKernel {
  static constexpr int kThreads = kBlockThreads, kMinBlocks = 2;
  using Acc = Accumulator<T>;

  Fprop p;
  Pullback pullback;
  Divider phases, windows, out_tiles, groups, batch;

  JAX_OPS_DEVICE void operator()() const {
    const auto [windows_before, phase] = phases.divide(grid_thread());
    const auto [tiles_before, window] = windows.divide(windows_before);
    const auto [groups_before, tile] = out_tiles.divide(tiles_before);
    const auto [rows_before, group] = groups.divide(groups_before);
    const auto [instance, row] = batch.divide(rows_before);
    const int64_t landing = window * p.out_stride + phase + p.out_offset, out = tile * kOuts;
    if (instance >= p.instances || landing < 0 || landing >= p.y.length) return;
    const int outs = least<int64_t>(p.outs - out, kOuts);
    const int64_t weights = instance * p.weight.instance_stride + p.at.origin + group * p.at.group +
                            out * p.at.out + phase * p.at.phase;

    Acc sums[kOuts] = {};
    JAX_OPS_ROLLED
    for (int64_t tap = 0; tap < p.taps; ++tap) {
      const int64_t position = window * p.stride + tap * p.dilation - p.pad;
      if (position < 0 || position >= p.x.length) continue;
      int64_t x = p.x.offset(instance, row, group * p.channels, position);
      int64_t w = weights + tap * p.at.tap;
      Acc of_tap[kOuts] = {};
      for (int64_t channel = 0; channel < p.channels;
           ++channel, x += p.x.channel_stride, w += p.at.channel) {
        const Acc input = load_factor<T>(p.x, x, p.prologue, pullback);
        JAX_OPS_UNROLL
        for (int o = 0; o < kOuts; ++o)
          of_tap[o] +=
              input * load_as<Acc>(p.weight.data, p.weight.type, w + least(o, outs - 1) * p.at.out);
      }
      JAX_OPS_UNROLL
      for (int o = 0; o < kOuts; ++o) sums[o] += of_tap[o];
    }
    const int64_t first = group * p.outs + out, offset = p.y.offset(instance, row, first, landing);
    const auto store = from_registers<T, 1>([&](T* array, auto visit) {
      JAX_OPS_UNROLL
      for (int o = 0; o < kOuts; ++o) visit(o, o < outs, array + offset + o * p.y.channel_stride);
    });
    SourceValues<Packs<T, 1, kOuts>> values;
    JAX_OPS_UNROLL
    for (int o = 0; o < kOuts; ++o) {
      load_sources(p.sources, offset + o * p.y.channel_stride, o < outs, values.factors.of[o],
                   values.residual.of[o]);
      if (o < outs) sums[o] += load_bias<Acc>(p.epilogue, instance, first + o);
    }
    finish<kOuts>(p.epilogue, p.sources, values, sums, store, p.y.data, p.preactivation);
  }
};

// A warp makes one part of one weight's sum. Each out has one more, for its bias.
template <typename T>
struct WgradKernel {
  static constexpr int kThreads = kBlockThreads, kMinBlocks = 2;
  using Acc = Accumulator<T>;

  Wgrad c;
  Pullback pullback;
  int64_t splits;
  Divider terms, taps, outs, groups, instances, windows;

  JAX_OPS_DEVICE void operator()() const {
    const auto [outs_before, term] = terms.divide(grid_thread() / kWarp);
    const auto [channel, tap] = taps.divide(term);
    const auto [groups_before, out] = outs.divide(outs_before);
    const auto [instances_before, group] = groups.divide(groups_before);
    const auto [split, instance] = instances.divide(instances_before);
    const bool is_bias = term == c.channels * c.taps;
    const reduce::Sums& sums = c.sums.of[is_bias];
    if (split >= splits || !sums.data) return;
    const int lane = device::thread_index() % kWarp;
    Acc sum = 0;
    for (int64_t i = split * kWarp + lane; i < c.batch * c.count; i += splits * kWarp) {
      const auto [row, window] = windows.divide(i);
      const int64_t position = window * c.stride + tap * c.dilation - c.pad;
      if (!is_bias && (position < 0 || position >= c.x.length)) continue;
      const int64_t x = c.x.offset(instance, row, group * c.channels + channel, position),
                    dy = c.dy.offset(instance, row, group * c.outs + out, window);
      sum += (is_bias ? 1 : load_factor<T>(c.x, x, c.prologue, {})) *
             load_factor<T>(c.dy, dy, {}, pullback);
    }
    sum = reduce::sum_lanes(sum);
    const int64_t index = (instance * c.groups + group) * c.outs + out;
    if (lane == 0)
      reduce::store_sum(sums, split, is_bias ? index : index * c.channels * c.taps + term, sum);
  }
};

}  // namespace jax_ops::dense::general
