// Which elements a thread draws for, and how it loads and stores them.
#pragma once

#include "device/pack.cuh"
#include "ops/random/plan.h"

namespace jax_ops::random {

// A thread's chunks of N elements begin at first, first + step, ... within its instance.
template <int N>
struct Share {
  int64_t instance, first;
  int step;

  JAX_OPS_DEVICE explicit Share(const Plan& plan) : step(N << plan.team_bits) {
    const int64_t thread = int64_t{device::block_index()} * kThreads + device::thread_index();
    const auto [quotient, tile] = plan.tiles.divide(thread >> plan.team_bits);
    instance = quotient;
    first = tile * plan.chunks * step + (thread & ((1 << plan.team_bits) - 1)) * N;
  }

  // Whether the thread has `chunks` whole chunks, and the block is one team.
  JAX_OPS_DEVICE bool is_full(const Plan& plan, int chunks) const {
    return step == N * kThreads && plan.chunks == chunks &&
           first + (chunks - 1) * N * kThreads + N <= plan.elements;
  }
};

// A instance may begin in the middle of a vector, so its chunks may too.
template <int N, typename T>
JAX_OPS_DEVICE Pack<T, N> load_chunk(const T* from, int count) {
  if (JAX_OPS_LIKELY(count == N && (Pack<T, N>::aligned(from)))) return Pack<T, N>::load(from);
  return Pack<T, N>::load_each(from, 0, count);
}

template <int N, typename T>
JAX_OPS_DEVICE void store_chunk(T* to, int count, const Pack<T, N>& chunk) {
  if (JAX_OPS_LIKELY(count == N && chunk.aligned(to))) return chunk.store(to);
  chunk.store_each(to, 0, count);
}

}  // namespace jax_ops::random
