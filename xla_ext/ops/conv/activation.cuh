// Activations and their derivatives. The kind is tested once for a whole array of values.
#pragma once

#include <cmath>

#include "device/pack.cuh"
#include "ops/conv/problem.h"

namespace jax_ops {

JAX_OPS_DEVICE float exponential(float x) { return device::fast_exp(x); }
JAX_OPS_DEVICE double exponential(double x) { return exp(x); }
JAX_OPS_DEVICE float reciprocal(float x) { return device::fast_reciprocal(x); }
JAX_OPS_DEVICE double reciprocal(double x) { return 1 / x; }
JAX_OPS_DEVICE double exp_minus_one(double x) { return expm1(x); }
JAX_OPS_DEVICE double normal_cdf(double x) { return 0.5 * erfc(x * -0.7071067811865476); }

template <typename V>
JAX_OPS_DEVICE V sigmoid(V x) {
  return reciprocal(1 + exponential(-x));
}

JAX_OPS_DEVICE float exp_minus_one(float x) {
  const float series = 1 / 2.f + x * (1 / 6.f + x * (1 / 24.f + x * (1 / 120.f + x * (1 / 720.f))));
  return fabsf(x) < 0.25f ? x + x * x * series : exponential(x) - 1;
}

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

// Calls each(function) with the activation as a function of a V.
template <typename V, typename Each>
JAX_OPS_DEVICE void visit_activation(Activation::Kind kind, V slope, Each each) {
  // As an equality this would join the others' jump table, and cost a bare call three branches.
  if (int(kind) <= Activation::kNone) return;
  if (kind == Activation::kSilu) {
    each([](V x) { return x * sigmoid(x); });
  } else if (kind == Activation::kLeakyRelu) {
    each([=](V x) { return x < 0 ? slope * x : x; });
  } else if (kind == Activation::kRelu) {
    each([](V x) { return x < 0 ? 0 : x; });
  } else if (kind == Activation::kGelu) {
    each([](V x) { return x * normal_cdf(x); });
  } else if (kind == Activation::kGeluTanh) {
    each([](V x) { return x * sigmoid(x * (V(kGeluLinear) + V(kGeluCubic) * x * x)); });
  } else if (kind == Activation::kSigmoid) {
    each([](V x) { return sigmoid(x); });
  } else if (kind == Activation::kElu) {
    each([](V x) { return x > 0 ? x : exp_minus_one(x); });
  } else {
    each([](V x) {
      const V e = exp_minus_one(x > 20 ? 40 : 2 * x);
      return e * reciprocal(e + 2);
    });
  }
}

template <int N, typename V>
JAX_OPS_DEVICE void activate(const Activation& activation, V* values) {
  visit_activation(activation.kind, V(activation.slope), [&](auto function) {
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i) values[i] = function(values[i]);
  });
}

// Elements as they are stored, in place. A word at a time takes few registers.
template <typename T, int V, int N>
JAX_OPS_DEVICE void activate(Activation::Kind kind, float slope, Pack<T, V> (&packs)[N]) {
  constexpr int kPerWord = 4 / sizeof(T), kWords = V / kPerWord;
  visit_activation(kind, slope, [&](auto function) {
    JAX_OPS_UNROLL
    for (int i = 0; i < N * kWords; ++i) {
      uint32_t& word = packs[i / kWords].words[i % kWords];
      const Pack<T, kPerWord> own{word};
      const float values[] = {function(own[0]), function(own[kPerWord - 1])};
      word = own.of(values).words[0];
    }
  });
}

// Calls each(function), which takes (x, dy) to dx. At 0 it follows jax.nn.
template <typename V, typename Each>
JAX_OPS_DEVICE void visit_derivative(const Activation& activation, Each each) {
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
  } else if (activation.kind == Activation::kElu) {
    each([](V x, V dy) { return x > 0 ? dy : dy * exponential(x); });
  } else if (activation) {
    // tanh is a sigmoid, twice as tall and half as wide.
    each([scale = V(activation.kind == Activation::kTanh ? 2 : 1)](V x, V dy) {
      const V s = sigmoid(-scale * fabs(x));
      return dy * (scale * scale) * (s - s * s);
    });
  }
}

// Takes `cotangents` back through the activation of `inputs`.
template <int N, typename Inputs, typename V>
JAX_OPS_DEVICE void pull_back(const Activation& activation, const Inputs& inputs, V* cotangents) {
  visit_derivative<V>(activation, [&](auto function) {
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i) cotangents[i] = function(inputs[i], cotangents[i]);
  });
}

// The same for elements as they are stored.
template <typename T, int V>
JAX_OPS_DEVICE void pull_back(const Activation& activation, const Pack<T, V>& inputs,
                              Pack<T, V>& cotangents) {
  constexpr int kPerWord = 4 / sizeof(T), kLast = kPerWord - 1;
  visit_derivative<float>(activation, [&](auto function) {
    JAX_OPS_UNROLL
    for (int i = 0; i < V / kPerWord; ++i) {
      const Pack<T, kPerWord> x{inputs.words[i]}, dy{cotangents.words[i]};
      const float values[] = {function(x[0], dy[0]), function(x[kLast], dy[kLast])};
      cotangents.words[i] = dy.of(values).words[0];
    }
  });
}

}  // namespace jax_ops
