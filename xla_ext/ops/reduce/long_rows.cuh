#pragma once

#include "ops/reduce/plan.h"
#include "ops/reduce/team.cuh"

namespace jax_ops::reduce {

// A team takes one piece of each of a few rows, in turn. It finds a row once, loads its whole
// vectors with no further tests, and leaves the elements before and after them to single lanes.
template <typename Source>
struct LongRows {
  using T = typename Source::Element;
  using Acc = Accumulator<T>;
  static constexpr int kThreads = max_row_threads(Source::kSums);
  static constexpr int kMinBlocks = Source::kSums == 1 ? 1 : 3;
  static constexpr int kVector = kVectorOf<T>, kSums = Source::kSums;
  static constexpr int kLoads = Source::kLoads;

  SumPair sums;
  Plan plan;
  Source source;

  template <int N, typename Loaded, typename Fixed>
  JAX_OPS_DEVICE void add(const Loaded& loaded, const Fixed& fixed, int64_t offset,
                          Acc (&totals)[kSums]) const {
    Acc values[kSums * N];
    source.template evaluate<N>(loaded, fixed, offset, 0, N, values);
    JAX_OPS_UNROLL
    for (int e = 0; e < kSums * N; ++e) totals[e / N] += values[e];
  }

  JAX_OPS_DEVICE void operator()() const {
    const int team = plan.team.divisor();
    // Neighbouring blocks take neighbouring memory.
    const auto [rest, piece] = plan.splits.divide(device::block_index());
    const auto [band, tile] = plan.tiles.divide(rest);
    const auto [member, lane] = plan.team.divide(device::thread_index());
    const int64_t output = int64_t{tile} * plan.team.quotient(device::thread_count()) + member;
    const bool exists = output < plan.outputs;
    const int64_t start = exists ? plan.kept.offset(output) : 0;
    const auto fixed = source.template load_fixed<1>(start);

    Acc totals[kSums] = {};
    const int first_row = band * plan.rows_per_band;
    const int end_row = exists ? least(first_row + plan.rows_per_band, plan.rows) : 0;
    JAX_OPS_ROLLED
    for (int row = first_row; row < end_row; ++row) {
      const int64_t first = plan.one_row ? start : start + plan.summed.offset(row);
      const int head = -first & (kVector - 1);
      const int64_t whole = (plan.row_length - head) & -kVector;
      const int64_t edge = lane < head ? lane : lane + whole;
      const bool has_edge = piece == 0 && edge < plan.row_length;
      typename Source::template Loaded<1> lone{};
      if (has_edge) lone = source.template load<1>(first + edge, 1);

      const int64_t begin = piece * plan.terms_per_split;
      int64_t offset = first + head + (begin + lane) * kVector;
      int left = least(whole / kVector - begin, plan.terms_per_split) - lane;
      JAX_OPS_ROLLED
      for (; left > 0; left -= team * kLoads, offset += team * kLoads * kVector) {
        typename Source::template Loaded<kVector> loaded[kLoads];
        JAX_OPS_UNROLL
        for (int i = 0; i < kLoads; ++i) {
          loaded[i] = {};
          if (i * team < left)
            loaded[i] = source.template load<kVector>(offset + i * team * kVector, kVector);
        }
        JAX_OPS_UNROLL
        for (int i = 0; i < kLoads; ++i) {
          if (i * team < left) add<kVector>(loaded[i], fixed, offset + i * team * kVector, totals);
        }
      }
      if (has_edge) add<1>(lone, fixed, first + edge, totals);
    }

    JAX_OPS_UNROLL
    for (int s = 0; s < kSums; ++s) {
      if (!sums.of[s].data) continue;
      const Acc total = sum_team(totals[s], lane, team, device::shared<Acc>() + s * kWarp);
      if (lane == 0 && exists)
        store_sum(sums.of[s], band * plan.splits.divisor() + piece, output, total);
    }
  }
};

}  // namespace jax_ops::reduce
