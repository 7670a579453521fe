// Tensor cores cut float32 factors to TF32, so the kernels round them first.
#pragma once

#include "device/matrix.cuh"
#include "device/pack.cuh"

namespace jax_ops::dense {

// Every 16-bit value is a TF32 value already.
template <typename T>
JAX_OPS_DEVICE uint32_t as_factor(float value) {
  return kIsHalf<T> ? device::as_bits(value) : device::round_tf32(device::as_bits(value));
}

// Gives the sum of the elements as they were.
JAX_OPS_DEVICE float round_vector(Pack<float, 4>& four) {
  const float total = (four[0] + four[1]) + (four[2] + four[3]);
  JAX_OPS_UNROLL
  for (uint32_t& word : four.words) word = device::round_tf32(word);
  return total;
}

// The block rounds N columns of `vectors` each in shared memory, from where the tensor cores read
// them. Thread t gets its share of the sum of column t % N.
template <int N>
JAX_OPS_DEVICE float round_columns(char* panels, int vectors) {
  const unsigned me = device::thread_index_anew(), sharers = unsigned(device::thread_count()) / N;
  float total = 0;
  JAX_OPS_ROLLED
  for (int i = me < sharers * N ? me / N : vectors; i < vectors; i += sharers) {
    float* at =
        reinterpret_cast<float*>(panels + device::panel_offset(N, me % N, i * kVectorBytes));
    auto four = Pack<float, 4>::load_shared(at);
    total += round_vector(four);
    four.store_shared(at);
  }
  device::fence_mma();
  device::sync_block();
  return total;
}

}  // namespace jax_ops::dense
