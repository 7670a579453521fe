#pragma once

#include "device/pack.cuh"
#include "ops/clip/plan.h"

namespace jax_ops::clip {

// Runs a Source (ops/reduce/launch.cuh) over every element, for the arrays that it writes.
template <typename Source>
struct Elementwise {
  static constexpr int kThreads = clip::kThreads, kMinBlocks = 4;
  using T = typename Source::Element;
  static constexpr int kVector = kVectorOf<T>, kStep = kThreads * kVector;

  int64_t elements;
  Source source;

  JAX_OPS_DEVICE void operator()() const {
    const int64_t first = int64_t{device::block_index()} * kStep * kVectorsPerThread +
                          device::thread_index() * kVector;
    typename Source::template Loaded<kVector> loaded[kVectorsPerThread] = {};
    JAX_OPS_UNROLL
    for (int i = 0; i < kVectorsPerThread; ++i) {
      const int count = pack_count<kVector>(elements - first - i * kStep);
      if (count) loaded[i] = source.template load<kVector>(first + i * kStep, count);
    }
    JAX_OPS_UNROLL
    for (int i = 0; i < kVectorsPerThread; ++i) {
      const int count = pack_count<kVector>(elements - first - i * kStep);
      Value<T> unused[2 * kVector];
      if (count) source.template evaluate<kVector>(loaded[i], first + i * kStep, 0, count, unused);
    }
  }
};

}  // namespace jax_ops::clip
