// The arithmetic of clip, as Sources (ops/reduce/launch.cuh) for a kernel to run.
#pragma once

#include "device/gather.cuh"
#include "ops/clip/plan.h"

namespace jax_ops::clip {

// As in XLA, NaN wins and -0 is below +0.
template <typename V>
JAX_OPS_DEVICE V larger(V a, V b) {
  if constexpr (std::is_same_v<V, float>) return device::max_or_nan(a, b);
  if constexpr (std::is_same_v<V, double>) {
    if (a == b) return device::as_bits(a) >> 63 ? b : a;
  }
  return a > b || a != a ? a : b;
}

template <typename V>
JAX_OPS_DEVICE V smaller(V a, V b) {
  if constexpr (std::is_same_v<V, float>) return device::min_or_nan(a, b);
  if constexpr (std::is_same_v<V, double>) {
    if (a == b) return device::as_bits(a) >> 63 ? a : b;
  }
  return a < b || a != a ? a : b;
}

template <typename T, int N, bool kEveryPack = false>
JAX_OPS_DEVICE Pack<T, N> load_input(const Input& input, int64_t index, int count) {
  const T* data = static_cast<const T*>(input.data);
  if (!data) return Pack<T, N>::repeat(input.constant);
  if (input.whole) return Pack<T, N>::load(data + index, 0, count);
  return load_broadcast<N, kEveryPack>(data, input.layout, {input.layout, index}, count);
}

template <typename T, int N>
struct Bounds {
  Pack<T, N> low, high;

  template <bool kEveryPack = false>
  static JAX_OPS_DEVICE Bounds load_apart(const Inputs& inputs, int64_t index, int count) {
    return {load_input<T, N, kEveryPack>(inputs.low, index, count),
            load_input<T, N, kEveryPack>(inputs.high, index, count)};
  }

  static JAX_OPS_DEVICE Bounds load(const Inputs& inputs, int64_t index, int count) {
    if (!inputs.alike) return load_apart<true>(inputs, index, count);
    const Layout& layout = inputs.low.layout;
    const Located first(layout, index);
    return {load_broadcast<N, true>(static_cast<const T*>(inputs.low.data), layout, first, count),
            load_broadcast<N, true>(static_cast<const T*>(inputs.high.data), layout, first, count)};
  }
};

template <typename T>
struct Forward {
  using Element = T;
  static constexpr int kResident = sizeof(T) == 1 ? 4 : 6;  // blocks of an elementwise kernel

  template <int N>
  struct Loaded {
    Pack<T, N> x;
    Bounds<T, N> bounds;
  };

  T* y;
  Inputs inputs;

  template <int N>
  JAX_OPS_DEVICE Loaded<N> load(int64_t index, int count) const {
    return {load_input<T, N>(inputs.x, index, count), Bounds<T, N>::load(inputs, index, count)};
  }

  template <int N>
  JAX_OPS_DEVICE void evaluate(const Loaded<N>& in, std::nullptr_t, int64_t index, int first,
                               int last, Value<T>* values) const {
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i)
      values[i] = smaller(larger(in.x[i], in.bounds.low[i]), in.bounds.high[i]);
    Pack<T, N>::of(values).store(y + index, first, last);
  }
};

// Where one element's cotangent goes. A tie shares it. Every comparison with NaN is false, so NaN
// passes none on.
template <typename V>
JAX_OPS_DEVICE void share(const Inputs& inputs, V x, V low, V high, V dy, V& dx, V& dlow,
                          V& dhigh) {
  const V low_tie = inputs.low.absent ? 1 : 0.5, high_tie = inputs.high.absent ? 1 : 0.5;
  const V raised = larger(x, low);
  const V outer = raised == high ? dy * high_tie : dy;
  const V passed = raised <= high ? outer : 0, inner = x == low ? passed * low_tie : passed;
  dx = x >= low ? inner : 0;
  dlow = x <= low ? inner : 0;
  dhigh = raised >= high ? outer : 0;
}

// Yields the gradients of both bounds for each element, and writes those that are full-size. Bounds
// that are alike and summed are FixedBackward's, so a kernel that sums leaves out their code.
template <typename T, bool kSummed>
struct Backward {
  using Element = T;
  using V = Value<T>;
  static constexpr int kSums = 2, kLoads = 2, kResident = 6;

  template <int N>
  struct Loaded {
    Pack<T, N> dy, x;
    Bounds<T, N> bounds;
  };

  Cotangents to;
  Inputs inputs;

  template <int>
  JAX_OPS_DEVICE std::nullptr_t load_fixed(int64_t) const {
    return {};
  }

  template <int N>
  JAX_OPS_DEVICE Loaded<N> load(int64_t index, int count) const {
    return {Pack<T, N>::load(static_cast<const T*>(to.dy) + index, 0, count),
            load_input<T, N>(inputs.x, index, count),
            kSummed ? Bounds<T, N>::load_apart(inputs, index, count)
                    : Bounds<T, N>::load(inputs, index, count)};
  }

  template <int N>
  JAX_OPS_DEVICE void evaluate(const Loaded<N>& in, std::nullptr_t, int64_t index, int first,
                               int last, V* values) const {
    V dx[N], *dlow = values, *dhigh = values + N;
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i)
      share(inputs, in.x[i], in.bounds.low[i], in.bounds.high[i], in.dy[i], dx[i], dlow[i],
            dhigh[i]);
    if (to.dx) Pack<T, N>::of(dx).store(static_cast<T*>(to.dx) + index, first, last);
    if (to.dlow) Pack<T, N>::of(dlow).store(static_cast<T*>(to.dlow) + index, first, last);
    if (to.dhigh) Pack<T, N>::of(dhigh).store(static_cast<T*>(to.dhigh) + index, first, last);
  }
};

// The usual case of that: x is full-size, and both bounds are the same for all terms of a sum. With
// no gathers in its loop it needs far fewer registers and instructions.
template <typename T>
struct FixedBackward {
  using Element = T;
  using V = Value<T>;
  static constexpr int kSums = 2, kLoads = reduce::kBatch;

  template <int N>
  struct Loaded {
    Pack<T, N> dy, x;
  };

  Cotangents to;
  Inputs inputs;

  template <int kOutputs>
  JAX_OPS_DEVICE Bounds<T, kOutputs> load_fixed(int64_t index) const {
    return Bounds<T, kOutputs>::load_apart(inputs, index, kOutputs);
  }

  template <int N>
  JAX_OPS_DEVICE Loaded<N> load(int64_t index, int count) const {
    return {Pack<T, N>::load(static_cast<const T*>(to.dy) + index, 0, count),
            Pack<T, N>::load(static_cast<const T*>(inputs.x.data) + index, 0, count)};
  }

  template <int N, int kOutputs>
  JAX_OPS_DEVICE void evaluate(const Loaded<N>& in, const Bounds<T, kOutputs>& bounds,
                               int64_t index, int first, int last, V* values) const {
    V dx[N];
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i)
      share(inputs, in.x[i], bounds.low[i % kOutputs], bounds.high[i % kOutputs], in.dy[i], dx[i],
            values[i], values[N + i]);
    if (to.dx) Pack<T, N>::of(dx).store(static_cast<T*>(to.dx) + index, first, last);
  }
};

}  // namespace jax_ops::clip
