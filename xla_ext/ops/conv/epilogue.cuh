// All arithmetic on a finished sum. A family starts its sums from `load_bias`, and hands them to
// `finish` with its own way to store them. Nothing here knows of tiles.
#pragma once

#include "device/pack.cuh"
#include "ops/conv/activation.cuh"

namespace jax_ops {

// Zero if there is none.
template <typename Acc>
JAX_OPS_DEVICE Acc load_bias(const Epilogue& epilogue, int64_t instance, int64_t out) {
  const Operand& bias = epilogue.bias;
  return bias.data ? load_as<Acc>(bias.data, bias.type, instance * bias.instance_stride + out) : 0;
}

// From sums to y, in place. A new operation goes here, and its derivative in `pull_back`.
template <int N, typename Acc>
JAX_OPS_DEVICE void apply(const Epilogue& epilogue, Acc* sums) {
  activate<N>(epilogue.activation, sums);
}

// store(array, values) puts N values in an array like y, or in shared memory on their way there.
template <int N, typename Acc, typename Store>
JAX_OPS_DEVICE void finish(const Epilogue& epilogue, Acc* sums, Store store, void* y) {
  apply<N>(epilogue, sums);
  store(y, sums);
}

// The same where the backward pass may want the sums too. These kernels mostly have a bare
// epilogue, so the rest lies out of line.
template <int N, typename Acc, typename Store>
JAX_OPS_DEVICE void finish(const Epilogue& epilogue, Acc* sums, Store store, void* y,
                           void* preactivation) {
  if (!JAX_OPS_LIKELY(epilogue.is_bare())) {
    if (preactivation) store(preactivation, sums);
    apply<N>(epilogue, sums);
  }
  store(y, sums);
}

// A thread's elements of the `Sources`, which it may load long before its sums are finished.
template <typename Values>
struct SourceValues {
  Values factors = {}, residual = {};
};

template <typename T, int N>
JAX_OPS_DEVICE void load_sources(const Sources& sources, int64_t offset, bool exists,
                                 Pack<T, N>& factors, Pack<T, N>& residual) {
  factors.load_if(exists && sources.factors, static_cast<const T*>(sources.factors) + offset);
  residual.load_if(exists && sources.residual, static_cast<const T*>(sources.residual) + offset);
}

// The same with sources.
template <int N, typename Values, typename Acc, typename Store>
JAX_OPS_DEVICE void finish(const Epilogue& epilogue, const Sources& sources,
                           const SourceValues<Values>& values, Acc* sums, Store store, void* y,
                           void* preactivation = nullptr) {
  if (preactivation) store(preactivation, sums);
  apply<N>(epilogue, sums);
  if (sources.activation) {
    pull_back<N>(sources.activation, values.factors, sums);
  } else if (sources.factors) {
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i) sums[i] *= values.factors[i];
  }
  if (sources.residual) {
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i) sums[i] += values.residual[i];
  }
  store(y, sums);
}

// Takes the cotangents of y back through the `gate`, and gives the gate's own.
template <int N, typename Values, typename Acc>
JAX_OPS_DEVICE void pull_back_gate(const Epilogue& epilogue, const Acc* sums, const Values& gate,
                                   Acc* cotangents, Acc* dgate) {
  JAX_OPS_UNROLL
  for (int i = 0; i < N; ++i) dgate[i] = sums[i];
  apply<N>(epilogue, dgate);
  JAX_OPS_UNROLL
  for (int i = 0; i < N; ++i) dgate[i] *= cotangents[i], cotangents[i] *= gate[i];
}

// Takes the cotangents of y back to those of the `sums`.
template <int N, typename Acc>
JAX_OPS_DEVICE void pull_back(const Epilogue& epilogue, const Acc* sums, Acc* cotangents) {
  pull_back<N>(epilogue.activation, sums, cotangents);
}

// The way straight from registers, in packs of kPack. locate(array, visit) must call
// visit(i, whether it exists, its address) for each pack i.
template <typename T, int kPack, typename Locate>
JAX_OPS_DEVICE auto from_registers(Locate locate) {
  return [=](void* array, const Value<T>* values) {
    locate(static_cast<T*>(array), [&](int i, auto exists, T* to) {
      Pack<T, kPack>::of(values + i * kPack).store_if(exists, to);
    });
  };
}

// The same for a single pack.
template <typename T, int N, typename Exists = std::true_type>
JAX_OPS_DEVICE auto pack_at(int64_t offset, Exists exists = {}) {
  return from_registers<T, N>([=](T* array, auto visit) { visit(0, exists, array + offset); });
}

}  // namespace jax_ops
