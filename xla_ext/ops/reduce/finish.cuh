#pragma once

#include "ops/reduce/team.cuh"

namespace jax_ops::reduce {

// Adds up partial sums and rounds them. The partials are in L2 and latency is all that counts, so
// the rows of a block share out the parts until a thread has about one batch of loads.
template <typename Acc>
struct Finish {
  static constexpr int kThreads = 1024, kMinBlocks = 1, kBatch = 8;

  SumPair results;
  const Acc* partials[2];
  int64_t parts;
  int first_blocks;  // the blocks after these take the second result
  int column_bits;

  JAX_OPS_DEVICE void operator()() const {
    const int which = device::block_index() >= first_blocks;
    const Sums& result = results.of[which];
    const int columns = 1 << column_bits, rows = device::thread_count() >> column_bits;
    const int row = device::thread_index() >> column_bits;
    const int64_t index = int64_t{device::block_index() - which * first_blocks} * columns +
                          (device::thread_index() & (columns - 1));
    const int64_t end = index < result.count ? parts : 0;
    Acc total[1] = {};
    JAX_OPS_ROLLED
    for (int64_t part = row; part < end; part += rows * kBatch) {
      const Acc* from = partials[which] + part * result.count + index;
      Acc terms[kBatch];
      JAX_OPS_UNROLL
      for (int i = 0; i < kBatch; ++i, from += rows * result.count) {
        terms[i] = part + i * rows < end ? load_value(from) : 0;
      }
      JAX_OPS_UNROLL
      for (int i = 0; i < kBatch; ++i) total[0] += terms[i];
    }
    sum_rows(total, row, rows, columns);
    if (row == 0 && index < result.count) store_sum(result, 0, index, total[0]);
  }
};

}  // namespace jax_ops::reduce
