#pragma once

#include "device/pack.cuh"
#include "ops/clip/plan.h"

namespace jax_ops::clip {

// Runs a Source (ops/reduce/launch.cuh) over every element, for the arrays that it writes.
template <typename Source>
struct Elementwise {
  static constexpr int kThreads = clip::kThreads, kMinBlocks = Source::kResident;
  using T = typename Source::Element;
  static constexpr int kVector = kVectorOf<T>;

  int64_t elements;
  Source source;

  JAX_OPS_DEVICE void operator()() const {
    const int64_t first =
        (int64_t{device::block_index()} * kThreads + device::thread_index()) * kVector;
    const int count = pack_count<kVector>(elements - first);
    if (count == 0) return;
    Value<T> unused[2 * kVector];
    source.template evaluate<kVector>(source.template load<kVector>(first, count), {}, first, 0,
                                      count, unused);
  }
};

}  // namespace jax_ops::clip
