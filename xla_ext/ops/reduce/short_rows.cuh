#pragma once

#include "ops/reduce/plan.h"
#include "ops/reduce/team.cuh"

namespace jax_ops::reduce {

// A team sums one contiguous row in a single round of loads. A small sum's time is that of fetching
// its code and its parameters, so this kernel has little of either.
template <typename T>
struct ShortRows {
  static constexpr int kThreads = max_row_threads(1), kMinBlocks = 1, kVector = kVectorOf<T>;
  using Acc = Accumulator<T>;

  const T* x;
  Sums sums;
  int terms, team_bits;

  JAX_OPS_DEVICE void operator()() const {
    const int team = 1 << team_bits, lane = device::thread_index() & (team - 1);
    const int64_t output =
        (int64_t{device::block_index()} * device::thread_count() + device::thread_index()) >>
        team_bits;
    const bool exists = output < sums.count;
    const T* from = x + (output * terms + lane) * kVector;
    Pack<T, kVector> loaded[kBatch] = {};
    JAX_OPS_UNROLL
    for (int i = 0; i < kBatch; ++i)
      loaded[i].load_if(exists && lane + i * team < terms, from + i * team * kVector);
    Acc totals[kBatch] = {};
    JAX_OPS_UNROLL
    for (int i = 0; i < kBatch * kVector; ++i)
      totals[i / kVector] += loaded[i / kVector][i % kVector];
    const Acc total = sum_team((totals[0] + totals[1]) + (totals[2] + totals[3]), lane, team,
                               device::shared<Acc>());
    if (lane == 0 && exists) store_sum(sums, 0, output, total);
  }
};

}  // namespace jax_ops::reduce
