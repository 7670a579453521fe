#pragma once

#include "base/slabs.h"
#include "device/span.cuh"

namespace jax_ops::broadcast {

// A thread loads single elements, and writes their copies to shared memory. Gathering each vector
// from rows that begin anywhere would take several times the instructions.
template <typename Word>
struct FillSlabs {
  static constexpr int kThreads = Slabs::kThreads, kMinBlocks = 8, kBatch = 4;

  const Word* x;
  Word* y;
  Slabs slabs;

  JAX_OPS_DEVICE void operator()() const {
    const int64_t first = int64_t{device::block_index()} * slabs.per_block;
    const int count = slabs.in_block(device::block_index()), width = slabs.width.divisor();
    const Word* from = x + first * width;
    Word *to = y + first * slabs.size, *buffer = device::shared<Word>();
    JAX_OPS_ROLLED
    for (int next = device::thread_index(); next < count * width; next += kBatch * kThreads) {
      Pack<Word, 1> loaded[kBatch] = {};
      JAX_OPS_UNROLL
      for (int i = 0; i < kBatch; ++i)
        loaded[i].load_if(next + i * kThreads < count * width, from + next + i * kThreads);
      JAX_OPS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (next + i * kThreads >= count * width) break;
        Word* cell = staged_at(buffer, to) + slabs.first_copy(next + i * kThreads);
        JAX_OPS_UNROLL_BY_4
        for (int copy = 0; copy < slabs.copies; ++copy) loaded[i].store_shared(cell + copy * width);
      }
    }
    device::sync_block();
    store_span(buffer, to, count * slabs.size);
  }
};

}  // namespace jax_ops::broadcast
