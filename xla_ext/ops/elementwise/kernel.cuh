#pragma once

#include "device/pack.cuh"
#include "ops/elementwise/input.h"

namespace jax_ops::elementwise {

// Runs a Source (ops/reduce/launch.cuh) over every element, for the arrays that it writes. A
// thread has kVectors, whose loads are all in flight at once.
template <typename Source, int kVectors = 1>
struct Kernel {
  static constexpr int kThreads = elementwise::kThreads, kMinBlocks = Source::kResident;
  using T = typename Source::Element;
  static constexpr int kVector = kVectorOf<T>;

  int64_t elements;
  Source source;

  JAX_OPS_DEVICE void operator()() const {
    const auto first = [](int i) {
      return ((int64_t{device::block_index()} * kVectors + i) * kThreads + device::thread_index()) *
             kVector;
    };
    const auto count = [&](int i) { return pack_count<kVector>(elements - first(i)); };
    decltype(source.template load<kVector>(0, 0)) loaded[kVectors];
    JAX_OPS_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      if (count(i)) loaded[i] = source.template load<kVector>(first(i), count(i));
    }
    Value<T> unused[2 * kVector];
    JAX_OPS_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      if (count(i)) source.template evaluate<kVector>(loaded[i], {}, first(i), 0, count(i), unused);
    }
  }
};

}  // namespace jax_ops::elementwise
