// The passes of a snake, as Sources (ops/reduce/launch.cuh) for a kernel to run.
#pragma once

#include "device/gather.cuh"
#include "ops/snake/formula.cuh"
#include "ops/snake/plan.h"

namespace jax_ops::snake {

template <typename T, int N>
struct Formulas {
  Formula<T> of[N];

  JAX_OPS_DEVICE Formulas(const Inputs& inputs, int64_t index, int count) {
    const Located first(inputs.alpha.layout, index);
    const auto load = [&](const void* data) {
      return load_broadcast<N>(static_cast<const float*>(data), inputs.alpha.layout, first, count);
    };
    const auto alpha = load(inputs.alpha.data), beta = load(inputs.beta);
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i) of[i] = {alpha[i], device::fast_reciprocal(beta[i])};
  }
};

template <typename T>
struct Forward {
  using Element = T;
  static constexpr int kResident = 4;

  T* y;
  Inputs inputs;

  template <int N>
  JAX_OPS_DEVICE Pack<T, N> load(int64_t index, int count) const {
    return Pack<T, N>::load(static_cast<const T*>(inputs.x) + index, 0, count);
  }

  template <int N>
  JAX_OPS_DEVICE void evaluate(const Pack<T, N>& x, std::nullptr_t, int64_t index, int first,
                               int last, float* values) const {
    const Formulas<T, N> snakes(inputs, index, last);
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i) values[i] = snakes.of[i](x[i]);
    Pack<T, N>::of(values).store(y + index, first, last);
  }
};

template <typename T>
struct Backward {
  using Element = T;
  static constexpr int kSums = 2, kLoads = 3;

  template <int N>
  struct Loaded {
    Pack<T, N> dy, x, skip;
  };

  Cotangents to;
  Inputs inputs;

  template <int kOutputs>
  JAX_OPS_DEVICE Formulas<T, kOutputs> load_fixed(int64_t index) const {
    return {inputs, index, kOutputs};
  }

  template <int N>
  JAX_OPS_DEVICE Loaded<N> load(int64_t index, int count) const {
    const auto from = [&](const void* data) {
      return Pack<T, N>::load(static_cast<const T*>(data) + index, 0, count);
    };
    return {from(to.dy), from(inputs.x), to.skip ? from(to.skip) : Pack<T, N>{}};
  }

  template <int N, int kOutputs>
  JAX_OPS_DEVICE void evaluate(const Loaded<N>& in, const Formulas<T, kOutputs>& snakes,
                               int64_t index, int first, int last, float* values) const {
    float dx[N];
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i) {
      const Formula<T>& snake = snakes.of[i % kOutputs];
      float for_alpha = 0, for_beta = 0;
      dx[i] = snake.pull_back(in.x[i], in.dy[i], for_alpha, for_beta) + in.skip[i];
      values[i] = snake.dalpha(for_alpha), values[N + i] = snake.dbeta(for_beta);
    }
    if (to.dx) Pack<T, N>::of(dx).store(static_cast<T*>(to.dx) + index, first, last);
  }
};

}  // namespace jax_ops::snake
