#pragma once

#include "ops/reduce/plan.h"
#include "ops/reduce/team.cuh"

namespace jax_ops::reduce {

// A team of threads makes one sum whose innermost axis is contiguous. Loads are always aligned
// vectors: a ragged row takes every vector that it touches and leaves out its neighbours' elements.
template <typename Source, bool kRagged>
struct Rows {
  using T = typename Source::Element;
  using Acc = Accumulator<T>;
  static constexpr int kThreads = max_row_threads(Source::kSums),
                       kMinBlocks = Source::kSums == 1 ? 1 : 3;
  static constexpr int kVector = kVectorOf<T>, kSums = Source::kSums;
  static constexpr int kLoads = Source::kLoads;

  SumPair sums;
  Plan plan;
  Source source;

  // The elements [first, last) of the vector at `offset` belong to the sum.
  struct Term {
    int64_t offset;
    int first, last;
  };

  JAX_OPS_DEVICE Term locate(int64_t start, int64_t term) const {
    if (!plan.one_row) {
      const auto [row, rest] = plan.row_terms.divide(term);
      start += plan.summed.offset(row);
      term = rest;
    }
    if constexpr (!kRagged) return {start + term * kVector, 0, kVector};
    const int64_t offset = (start & -kVector) + term * kVector;
    return {offset, pack_count<kVector>(start - offset),
            pack_count<kVector>(start + plan.row_length - offset)};
  }

  JAX_OPS_DEVICE void operator()() const {
    const int team = plan.team.divisor();
    const auto [tile, split] = plan.splits.divide(device::block_index());
    const auto [member, lane] = plan.team.divide(device::thread_index());
    const int64_t output = int64_t{tile} * plan.team.quotient(device::thread_count()) + member;
    const int64_t start = plan.kept.offset(output), begin = split * plan.terms_per_split;
    const int64_t end = output < plan.outputs ? least(begin + plan.terms_per_split, plan.terms) : 0;

    const auto fixed = source.template load_fixed<1>(output < plan.outputs ? start : 0);
    Acc totals[kSums] = {};
    JAX_OPS_ROLLED
    for (int64_t next = begin + lane; next < end; next += team * kLoads) {
      Term terms[kLoads];
      typename Source::template Loaded<kVector> loaded[kLoads] = {};
      JAX_OPS_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        terms[i] = next + i * team < end ? locate(start, next + i * team) : Term{};
        if (terms[i].last == 0) continue;
        const int count = kRagged ? pack_count<kVector>(plan.elements - terms[i].offset) : kVector;
        loaded[i] = source.template load<kVector>(terms[i].offset, count);
      }
      JAX_OPS_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        if (terms[i].last == 0) continue;
        const int first = kRagged ? terms[i].first : 0, last = kRagged ? terms[i].last : kVector;
        Acc values[kSums * kVector];
        source.template evaluate<kVector>(loaded[i], fixed, terms[i].offset, first, last, values);
        JAX_OPS_UNROLL
        for (int e = 0; e < kSums * kVector; ++e) {
          if (first <= e % kVector && e % kVector < last) totals[e / kVector] += values[e];
        }
      }
    }

    JAX_OPS_UNROLL
    for (int s = 0; s < kSums; ++s) {
      if (!sums.of[s].data) continue;
      const Acc total = sum_team(totals[s], lane, team, device::shared<Acc>() + s * kWarp);
      if (lane == 0 && output < plan.outputs) store_sum(sums.of[s], split, output, total);
    }
  }
};

}  // namespace jax_ops::reduce
