#pragma once

#include "ops/conv/depthwise/tiled/slice.cuh"

namespace jax_ops::depthwise::tiled {

// For dx a thread makes a run of one phase, last to first, which reverses the taps. For dweight it
// keeps a few taps of one phase from tile to tile, and correlates x with its own slice of dy. A
// fused plan does both in a TiledSlice.
template <typename T, int kChannelsLast>
struct BackwardKernel {
  static constexpr int kThreads = kBlockThreads, kMinBlocks = 3;
  using Block = TiledBlock<T, kChannelsLast>;
  using Signal = typename Block::Signal;
  using Tile = typename Block::Tile;
  static constexpr int kRun = Block::kRun;

  Convolution conv;
  Plan plan;
  Arrays arrays;

  JAX_OPS_DEVICE void make_input_gradient(const Block& block, Tile tile, const Signal& dy,
                                          const Signal& dx) const {
    const int stride = conv.stride, multiplier = plan.multiplier.divisor();
    JAX_OPS_ROLLED
    for (int run = device::thread_index(); run < plan.runs.count; run += device::thread_count()) {
      const auto [channel, phase, piece] = block.task(plan.runs, run);
      if (channel >= block.channels || tile.output + piece * kRun >= plan.end) continue;
      const int last = piece * kRun + kRun - 1;
      float sums[kRun];
      JAX_OPS_UNROLL
      for (int i = 0; i < kRun; ++i) sums[i] = block.bias(channel);
      JAX_OPS_ROLLED
      for (int out = channel * multiplier; out < (channel + 1) * multiplier; ++out)
        block.filter(dy.at(out, block.halo() + last, -1), out, phase, sums);
      dx.at(channel, last * stride + phase, -stride).write(sums);
    }
  }

  // Only outputs that exist take part, so a NaN in x meets no padding of dy.
  JAX_OPS_DEVICE void add_totals(const Block& block, Tile tile, const Signal& x, const Signal& dy,
                                 TiledTotals& totals) const {
    const auto [out, tap_group, slice] = block.task(plan.sums, device::thread_index());
    const int first = most(slice * plan.slice_length, -tile.output);
    const int end = least(least((slice + 1) * plan.slice_length, plan.outputs),
                          int(conv.out_length) - tile.output);
    if (device::thread_index() >= plan.sums.count || out >= block.outs || first >= end) return;
    const int stride = conv.stride;
    const auto [in_phase, phase] = plan.stride.divide(tap_group);
    const auto inputs = x.at(plan.multiplier.quotient(out),
                             (first + in_phase * plan.summed_taps) * stride + phase, stride);
    const auto cotangents = dy.at(out, block.halo() + first, 1);
    if (plan.summed_taps == kFewTaps) {
      correlate<kFewTaps>(inputs, cotangents, end - first, totals, totals[bias_total(0)]);
    } else if (plan.summed_taps == kSomeTaps) {
      correlate<kSomeTaps>(inputs, cotangents, end - first, totals, totals[bias_total(0)]);
    } else {
      correlate<kManyTaps>(inputs, cotangents, end - first, totals, totals[bias_total(0)]);
    }
  }

  template <int M, int N = 1, typename Use>
  JAX_OPS_DEVICE void visit_taps(Use use) const {
    if constexpr (N < fused_taps(M)) {
      if (plan.phase_taps > N) return visit_taps<M, N + 1>(use);
    }
    use(std::type_identity<TiledSlice<T, kChannelsLast, N, M>>{});
  }

  JAX_OPS_DEVICE void make_all(const Block& block, Tile tile, const Signal& x, const Signal& dy,
                               const Signal& dx, TiledTotals& totals) const {
    const auto task = block.task(plan.sums, device::thread_index());
    const int first = task.piece * plan.slice_length;
    const int end = least(tile.output + least(first + plan.slice_length, plan.outputs), plan.end);
    if (task.channel >= block.channels || task.piece >= plan.slices) return;
    if (tile.output + first >= end) return;
    const auto walk = [&]<typename Slice>(std::type_identity<Slice>) {
      Slice(block, task, first, x, dy, dx).walk(tile.output + first, end, totals);
    };
    plan.multiplier.divisor() == 1 ? visit_taps<1>(walk) : visit_taps<2>(walk);
  }

  // Adds the threads' totals over the slices, in the memory that held the tile.
  JAX_OPS_DEVICE void store_totals(const Block& block, const TiledTotals& totals) const {
    float* staged = device::shared<float>();
    device::sync_block();
    JAX_OPS_UNROLL
    for (int i = 0; i < kTiledTotals; ++i)
      staged[device::thread_index() * kTiledTotals + i] = totals[i];
    device::sync_block();

    const int fastest = plan.sums.fastest.divisor(), slowest = fastest * plan.sums.phases.divisor();
    const int per_out = kChannelsLast ? 1 : slowest;
    const int per_slice = kChannelsLast ? slowest : 1;
    const int weights = block.outs * int(conv.width);
    JAX_OPS_ROLLED
    for (int i = device::thread_index(); i < weights + block.outs; i += device::thread_count()) {
      const bool is_bias = i >= weights;
      if (!arrays.sums.of[is_bias].data) continue;
      const auto [out, tap] = is_bias ? SmallDivider::Result{i - weights, 0} : plan.width.divide(i);
      const auto [in_phase, phase] = plan.stride.divide(tap);
      const int tap_group = in_phase / plan.summed_taps * int(conv.stride) + phase;
      const auto [owner, own] =
          plan.fused ? plan.multiplier.divide(out) : SmallDivider::Result{out, 0};
      const float* from =
          staged + (owner * per_out + tap_group * fastest) * kTiledTotals +
          (is_bias ? bias_total(own) : own * plan.phase_taps + in_phase % plan.summed_taps);
      float total = 0;
      JAX_OPS_UNROLL_BY_4
      for (int slice = 0; slice < plan.slices; ++slice)
        total += from[slice * per_slice * kTiledTotals];
      block.store_gradient(is_bias, block.first_out, is_bias ? out : i, total);
    }
  }

  JAX_OPS_DEVICE void operator()() const {
    const Block block(conv, plan, arrays);
    TiledTotals totals = {};
    JAX_OPS_ROLLED
    for (int index = block.part; index < plan.tiles; index += plan.parts) {
      const Tile tile = block.tile(index);
      const auto x = block.inputs(plan.x, tile, arrays.x.instance_stride);
      const auto dy = block.outputs(tile, arrays.dy.instance_stride);
      if (arrays.sums.of[0].data) x.load(arrays.x.data);
      dy.load(arrays.dy.data);
      if (arrays.dx && index == block.part) block.stage_parameters(!arrays.x.data);
      await_spans();

      const auto dx = block.inputs(plan.dx, tile, true);
      if (plan.fused) {
        make_all(block, tile, x, dy, dx, totals);
      } else {
        if (plan.sums.count) add_totals(block, tile, x, dy, totals);
        if (arrays.dx) make_input_gradient(block, tile, dy, dx);
      }
      device::sync_block();
      if (arrays.dx) dx.store(arrays.dx);
    }
    if (plan.sums.count) store_totals(block, totals);
  }
};

}  // namespace jax_ops::depthwise::tiled
