// Activations and their derivatives. The kind is tested once for a whole array of values.
#pragma once

#include <cmath>

#include "device/intrinsics.cuh"
#include "ops/conv/problem.h"

namespace jax_ops {

JAX_OPS_DEVICE float exponential(float x) { return device::fast_exp(x); }
JAX_OPS_DEVICE double exponential(double x) { return exp(x); }
JAX_OPS_DEVICE float sigmoid(float x) { return device::fast_reciprocal(1 + exponential(-x)); }
JAX_OPS_DEVICE double sigmoid(double x) { return 1 / (1 + exponential(-x)); }
JAX_OPS_DEVICE double normal_cdf(double x) { return 0.5 * erfc(x * -0.7071067811865476); }

// Abramowitz and Stegun 26.2.17: within 7.5e-8, in a third of erff's instructions.
JAX_OPS_DEVICE float normal_cdf(float x) {
  const float t = device::fast_reciprocal(1 + 0.2316419f * fabsf(x));
  const float series =
      t * (0.319381530f +
           t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
  const float tail = 0.3989422804f * exponential(-0.5f * x * x) * series;
  return x < 0 ? tail : 1 - tail;
}

// The tanh form of GELU is x * sigmoid(x * (kGeluLinear + kGeluCubic * x * x)).
inline constexpr double kGeluLinear = 1.5957691216057308, kGeluCubic = 0.044715 * kGeluLinear;

template <int N, typename V>
JAX_OPS_DEVICE void activate(const Activation& activation, V* values) {
  const auto each = [&](auto function) {
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i) values[i] = function(values[i]);
  };
  if (activation.kind == Activation::kNone) return;
  if (activation.kind == Activation::kSilu) {
    each([](V x) { return x * sigmoid(x); });
  } else if (activation.kind == Activation::kRelu) {
    each([](V x) { return x < 0 ? 0 : x; });
  } else if (activation.kind == Activation::kGelu) {
    each([](V x) { return x * normal_cdf(x); });
  } else if (activation.kind == Activation::kGeluTanh) {
    each([](V x) { return x * sigmoid(x * (V(kGeluLinear) + V(kGeluCubic) * x * x)); });
  } else {
    each([slope = V(activation.slope)](V x) { return x < 0 ? slope * x : x; });
  }
}

// Takes `cotangents` back through the activation of `inputs`. At 0 it follows jax.nn.
template <int N, typename V>
JAX_OPS_DEVICE void pull_back(const Activation& activation, const V* inputs, V* cotangents) {
  const auto each = [&](auto function) {
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i) cotangents[i] = function(inputs[i], cotangents[i]);
  };
  if (activation.kind == Activation::kSilu) {
    each([](V x, V dy) {
      const V s = sigmoid(x);
      return dy * s * (1 + (x - x * s));
    });
  } else if (activation.kind == Activation::kRelu) {
    each([](V x, V dy) { return x > 0 ? dy : 0; });
  } else if (activation.kind == Activation::kGelu) {
    each([](V x, V dy) {
      return dy * (normal_cdf(x) + x * V(0.3989422804014327) * exponential(V(-0.5) * x * x));
    });
  } else if (activation.kind == Activation::kGeluTanh) {
    each([](V x, V dy) {
      const V s = sigmoid(x * (V(kGeluLinear) + V(kGeluCubic) * x * x));
      return dy * s * (1 + (x - x * s) * (V(kGeluLinear) + V(3 * kGeluCubic) * x * x));
    });
  } else if (activation.kind == Activation::kLeakyRelu) {
    each([slope = V(activation.slope)](V x, V dy) { return x >= 0 ? dy : slope * dy; });
  }
}

}  // namespace jax_ops
