#pragma once

#include "base/slabs.h"
#include "device/span.cuh"
#include "ops/reduce/team.cuh"

namespace jax_ops::reduce {

// A block stages its slabs as they lie, and then each thread makes whole sums.
template <typename T>
struct SumSlabs {
  static constexpr int kThreads = Slabs::kThreads, kMinBlocks = 8;

  const T* x;
  Sums sums;
  Slabs slabs;

  JAX_OPS_DEVICE void operator()() const {
    const int64_t first = int64_t{device::block_index()} * slabs.per_block;
    const int count = slabs.in_block(device::block_index()), width = slabs.width.divisor();
    const T* from = x + first * slabs.size;
    load_span(device::shared<T>(), from, count * slabs.size, x + slabs.count * slabs.size);
    await_spans();
    JAX_OPS_ROLLED
    for (int i = device::thread_index(); i < count * width; i += kThreads) {
      const T* cell = staged_at(device::shared<T>(), from) + slabs.first_copy(i);
      Accumulator<T> total = 0;
      JAX_OPS_UNROLL_BY_4
      for (int copy = 0; copy < slabs.copies; ++copy)
        total += Pack<T, 1>::load_shared(cell + copy * width)[0];
      store_sum(sums, 0, first * width + i, total);
    }
  }
};

}  // namespace jax_ops::reduce
