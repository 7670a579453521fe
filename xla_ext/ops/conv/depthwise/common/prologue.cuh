// All arithmetic between x and u, the array that a fused kernel convolves.
#pragma once

#include "ops/conv/activation.cuh"
#include "ops/conv/depthwise/problem.h"
#include "ops/reduce/team.cuh"
#include "ops/snake/formula.cuh"

namespace jax_ops::depthwise {

// For V adjacent channels. Element i of a run belongs to channel i % V of them.
template <typename T, int V, bool kTakesSnakes = true>
class Prologue {
 public:
  JAX_OPS_DEVICE Prologue(const Convolution& conv, const FusedArrays& arrays, int instance,
                          int64_t channel)
      : arrays_(arrays),
        first_sum_(channel < conv.channels ? instance * conv.channels + channel : -1) {
    const auto load = [&](const Operand& array, int v) {
      return load_as<float>(array.data, array.type, instance * array.instance_stride + channel + v);
    };
    if (!is_snake() || first_sum_ < 0) return;
    JAX_OPS_UNROLL
    for (int v = 0; v < V; ++v) {
      const float alpha = load(arrays.alpha, v);
      snakes_[v] = {alpha,
                    device::fast_reciprocal(arrays.beta.data ? load(arrays.beta, v) : alpha)};
    }
  }

  // Zero wherever exists(i) is false.
  template <int N, typename Values, typename Exists>
  JAX_OPS_DEVICE Pack<T, N> apply(const Values& x, const Values& gate, Exists exists) const {
    float values[N];
    activate<N>(x, values);
    if (arrays_.input_gate.data) {
      JAX_OPS_UNROLL
      for (int i = 0; i < N; ++i) values[i] *= gate[i];
    }
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i) values[i] = exists(i) ? values[i] : 0;
    return Pack<T, N>::of(values);
  }

  // Takes the cotangents of u back to those of x, and calls store(the gate's). Where x is zero, a
  // snake's totals stay as they are.
  template <int N, typename Values, typename Store>
  JAX_OPS_DEVICE void pull_back(const Values& x, const Values& gate, float* cotangents,
                                Store store) {
    if (!kTakesSnakes && arrays_.input_activation.kind == Activation::kSigmoid &&
        arrays_.input_gate.data)
      return pull_back_glu<N>(x, gate, cotangents, store);
    if (arrays_.dinput_gate.data) {
      float dgate[N];
      activate<N>(x, dgate);
      JAX_OPS_UNROLL
      for (int i = 0; i < N; ++i) dgate[i] *= cotangents[i];
      store(dgate);
    }
    if (arrays_.input_gate.data) {
      JAX_OPS_UNROLL
      for (int i = 0; i < N; ++i) cotangents[i] *= gate[i];
    }
    if (!is_snake()) return jax_ops::pull_back<N>(arrays_.input_activation, x, cotangents);
    JAX_OPS_UNROLL
    for (int i = 0, v = 0; i < N; v = ++i % V)
      cotangents[i] = snakes_[v].pull_back(x[i], cotangents[i], totals_[v], totals_[V + v]);
  }

  // The whole block calls this, as `rows` rows of `columns` threads that differ in their channels.
  // It needs 2 * V floats of shared memory for each thread.
  JAX_OPS_DEVICE void store_totals(int part, int row, int rows, int columns) {
    const auto& [dalpha, dbeta] = arrays_.snake_sums.of;
    if (!dalpha.data && !dbeta.data) return;
    device::sync_block();
    reduce::sum_rows(totals_, row, rows, columns);
    JAX_OPS_UNROLL
    for (int v = 0; v < V && row == 0 && first_sum_ >= 0; ++v) {
      const float of_beta = snakes_[v].dbeta(totals_[V + v]);
      const float of_alpha = snakes_[v].dalpha(totals_[v]) + (arrays_.beta.data ? 0 : of_beta);
      if (dalpha.data) reduce::store_sum(dalpha, part, first_sum_ + v, of_alpha);
      if (dbeta.data) reduce::store_sum(dbeta, part, first_sum_ + v, of_beta);
    }
  }

 private:
  // Both gradients from one sigmoid.
  template <int N, typename Values, typename Store>
  JAX_OPS_DEVICE void pull_back_glu(const Values& x, const Values& gate, float* cotangents,
                                    Store store) const {
    float dgate[N];
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i) {
      const float s = sigmoid(x[i]);
      dgate[i] = s * cotangents[i], cotangents[i] = dgate[i] * gate[i] * (1 - s);
    }
    if (arrays_.dinput_gate.data) store(dgate);
  }

  JAX_OPS_DEVICE bool is_snake() const {
    return kTakesSnakes && arrays_.input_activation.kind == Activation::kSnake;
  }

  template <int N, typename Values>
  JAX_OPS_DEVICE void activate(const Values& x, float* values) const {
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i) values[i] = x[i];
    if (!is_snake()) return jax_ops::activate<N>(arrays_.input_activation, values);
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i) values[i] = snakes_[i % V](values[i]);
  }

  const FusedArrays& arrays_;
  int64_t first_sum_;  // negative if the channels do not exist
  snake::Formula<T> snakes_[V] = {};
  float totals_[2 * V] = {};
};

// Stands in for it in a kernel that is not fused.
struct NoPrologue {
  JAX_OPS_DEVICE NoPrologue(const Convolution&, const Arrays&, int, int64_t) {}
};

template <typename T, bool kFused, bool kTakesSnakes = true>
using PrologueOf = std::conditional_t<kFused, Prologue<T, 1, kTakesSnakes>, NoPrologue>;

}  // namespace jax_ops::depthwise
