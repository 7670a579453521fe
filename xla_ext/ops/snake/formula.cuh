#pragma once

#include "device/pack.cuh"

namespace jax_ops::snake {

// x + sin(alpha * x)^2 / beta, as exactly as a T can show.
template <typename T>
struct Formula {
  float alpha, inverse_beta;

  JAX_OPS_DEVICE float operator()(float x) const {
    const float sine = sin(alpha * x);
    return x + sine * sine * inverse_beta;
  }

  // Returns dx, and adds to the sums that `dalpha` and `dbeta` take.
  JAX_OPS_DEVICE float pull_back(float x, float dy, float& for_alpha, float& for_beta) const {
    const float angle = alpha * x, sine = sin(angle), slope = dy * sin(2 * angle);
    for_alpha += slope * x, for_beta += dy * sine * sine;
    return dy + slope * (alpha * inverse_beta);
  }

  JAX_OPS_DEVICE float dalpha(float sum) const { return sum * inverse_beta; }
  JAX_OPS_DEVICE float dbeta(float sum) const { return sum * -(inverse_beta * inverse_beta); }

  // The instruction's error does not shrink with the angle, which float32 would show.
  static JAX_OPS_DEVICE float sin(float x) {
    if (kIsHalf<T>) return device::fast_sin(x);
    const float series = x + x * x * x * (x * x * (1 / 120.f) - 1 / 6.f);
    return fabsf(x) < 0.25f ? series : device::fast_sin(x);
  }
};

}  // namespace jax_ops::snake
