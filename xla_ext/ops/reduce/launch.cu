#include "ops/reduce/launch.cuh"

namespace jax_ops::reduce {

template <typename T>
struct Array {
  using Element = T;
  static constexpr int kSums = 1, kStreams = 1;
  template <int N>
  using Loaded = Pack<T, N>;

  const T* x;

  template <int N>
  JAX_OPS_DEVICE Loaded<N> load(int64_t offset, int count) const {
    return Loaded<N>::load(x + offset, 0, count);
  }

  template <int N>
  JAX_OPS_DEVICE void evaluate(const Loaded<N>& loaded, int64_t, int, int, Value<T>* values) const {
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i) values[i] = loaded[i];
  }
};

void launch(device::Stream stream, const Plan& plan, Type type, const void* x,
            const SumPair& sums) {
  visit_float(type, [&]<typename T>(T) {
    launch_sums(stream, plan, Array<T>{static_cast<const T*>(x)}, sums);
  });
}

}  // namespace jax_ops::reduce
