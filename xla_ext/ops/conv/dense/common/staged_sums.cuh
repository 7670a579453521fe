// Stores the parameters' gradients that a block has left in shared memory.
#pragma once

#include "device/span.cuh"
#include "ops/reduce/team.cuh"

namespace jax_ops::dense {

// `staged` has a line of `terms` for each of `outs` from `first` on, and then their dbias.
JAX_OPS_DEVICE void store_gradients(const reduce::SumPair& sums, int split, int64_t first, int outs,
                                    int terms, const float* staged, int pitch, Team team) {
  const auto& [weights, biases] = sums.of;
  const int lane = team.lane % kWarp;
  JAX_OPS_ROLLED
  for (int out = team.lane; biases.data && out < outs; out += team.size)
    reduce::store_sum(biases, split, first + out, staged[outs * pitch + out]);
  JAX_OPS_ROLLED
  for (int out = team.lane / kWarp; out < outs; out += team.size / kWarp) {
    const float* from = staged + out * pitch;
    const int64_t index = (first + out) * terms;
    if (weights.type == Type::kF32 && terms % 4 == 0) {
      float* to = static_cast<float*>(weights.data) + split * weights.count + index;
      JAX_OPS_ROLLED
      for (int i = 4 * lane; i < terms; i += 4 * kWarp)
        Pack<float, 4>::load_shared(from + i).store(to + i);
      continue;
    }
    JAX_OPS_ROLLED
    for (int i = lane; i < terms; i += kWarp) reduce::store_sum(weights, split, index + i, from[i]);
  }
}

}  // namespace jax_ops::dense
