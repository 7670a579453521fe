#pragma once

#include "ops/reduce/plan.h"
#include "ops/reduce/team.cuh"

namespace jax_ops::reduce {

// A thread owns N adjacent outputs. The rows of a block share out the terms of their sums.
template <typename Source, int N>
struct Columns {
  using T = typename Source::Element;
  using Acc = Accumulator<T>;
  static constexpr int kThreads = kColumnThreads, kMinBlocks = column_blocks(Source::kSums);
  static constexpr int kSums = Source::kSums;
  static constexpr int kLoads = (N == 1 ? 2 : 1) * Source::kLoads;

  SumPair sums;
  Plan plan;
  Source source;

  JAX_OPS_DEVICE void scatter(const Acc (&totals)[kSums * N], int split, int64_t output) const {
    auto at = plan.places.place(output);
    int64_t place = plan.places.offset(at);
    JAX_OPS_UNROLL
    for (int e = 0; e < N; ++e, place = plan.places.advance(at, place)) {
      JAX_OPS_UNROLL
      for (int s = 0; s < kSums; ++s) {
        Acc* to = static_cast<Acc*>(sums.of[s].data);
        if (to) store_value(to + split * plan.outputs + place, totals[s * N + e]);
      }
    }
  }

  JAX_OPS_DEVICE void operator()() const {
    const int columns = plan.team.divisor(), rows = plan.team.quotient(device::thread_count());
    const auto [tile, split] = plan.splits.divide(device::block_index());
    const auto [row, column] = plan.team.divide(device::thread_index());
    const int64_t output = (int64_t{tile} * columns + column) * N;
    const int64_t start = plan.kept.offset(output), begin = split * plan.terms_per_split;
    const int64_t end = output < plan.outputs ? least(begin + plan.terms_per_split, plan.terms) : 0;

    const auto fixed = source.template load_fixed<N>(output < plan.outputs ? start : 0);
    Acc totals[kSums * N] = {};
    const auto add = [&](const auto& loaded, int64_t offset, int count) {
      Acc values[kSums * N];
      source.template evaluate<N>(loaded, fixed, offset, 0, count, values);
      JAX_OPS_UNROLL
      for (int e = 0; e < kSums * N; ++e) {
        if (e % N < count) totals[e] += values[e];
      }
    };
    JAX_OPS_ROLLED
    for (int64_t next = begin + row; next < end; next += rows * kLoads) {
      int64_t offsets[kLoads] = {};
      typename Source::template Loaded<N> loaded[kLoads] = {};
      JAX_OPS_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        if (next + i * rows >= end) continue;
        offsets[i] = start + plan.summed.offset(next + i * rows);
        loaded[i] = source.template load<N>(offsets[i], N);
      }
      JAX_OPS_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        if (next + i * rows < end) add(loaded[i], offsets[i], N);
      }
    }
    if (N > 1 && !JAX_OPS_LIKELY(output >= plan.left_over || split + row > 0)) {
      const int64_t offset = plan.elements - plan.left_over + output;
      const int count = pack_count<N>(plan.left_over - output);
      add(source.template load<N>(offset, count), offset, count);
    }

    sum_rows(totals, row, rows, columns);
    if (row != 0 || output >= plan.outputs) return;
    if (N > 1 && plan.scatters) return scatter(totals, split, output);
    const int64_t index = split * plan.outputs + output;
    JAX_OPS_UNROLL
    for (int s = 0; s < kSums; ++s) {
      const Sums& to = sums.of[s];
      if (!to.data) continue;
      if (kIsHalf<T> && to.type != Type::kF32) {
        Pack<T, N>::of(totals + s * N).store(static_cast<T*>(to.data) + index);
      } else {
        Pack<Acc, N>::of(totals + s * N).store(static_cast<Acc*>(to.data) + index);
      }
    }
  }
};

}  // namespace jax_ops::reduce
