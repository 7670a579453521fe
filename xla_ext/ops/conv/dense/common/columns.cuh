// The operand that tensor cores read straight from shared memory.
#pragma once

#include "device/matrix.cuh"
#include "device/pack.cuh"

namespace jax_ops::dense {

// Rounds some vectors of one of N float32 columns to TF32, in place: every `step`-th from `first`
// on. Gives the sum of their elements as they were.
template <int N>
JAX_OPS_DEVICE float round_column(char* panels, int column, int first, int step, int vectors) {
  float total = 0;
  JAX_OPS_ROLLED
  for (int i = first; i < vectors; i += step) {
    float* at =
        reinterpret_cast<float*>(panels + device::panel_offset(N, column, i * kVectorBytes));
    auto four = Pack<float, 4>::load_shared(at);
    total += (four[0] + four[1]) + (four[2] + four[3]);
    JAX_OPS_UNROLL
    for (uint32_t& word : four.words) word = device::round_tf32(word);
    four.store_shared(at);
  }
  return total;
}

// The block rounds all N, of `vectors` each. Thread t gets its share of the sum of column t % N.
template <int N>
JAX_OPS_DEVICE float round_columns(char* panels, int vectors) {
  const unsigned me = device::thread_index(), sharers = unsigned(device::thread_count()) / N;
  const float total =
      me < sharers * N ? round_column<N>(panels, me % N, me / N, sharers, vectors) : 0;
  device::fence_mma();
  device::sync_block();
  return total;
}

}  // namespace jax_ops::dense
