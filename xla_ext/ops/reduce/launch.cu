#include "ops/reduce/launch.cuh"
#include "ops/reduce/short_rows.cuh"
#include "ops/reduce/slabs.cuh"

namespace jax_ops::reduce {

// The Source that yields the elements of x as they are.
template <typename T>
struct Array {
  using Element = T;
  static constexpr int kSums = 1, kLoads = kBatch;
  template <int N>
  using Loaded = Pack<T, N>;

  const T* x;

  template <int>
  JAX_OPS_DEVICE std::nullptr_t load_fixed(int64_t) const {
    return {};
  }

  template <int N>
  JAX_OPS_DEVICE Loaded<N> load(int64_t offset, int count) const {
    return Loaded<N>::load(x + offset, 0, count);
  }

  template <int N>
  JAX_OPS_DEVICE void evaluate(const Loaded<N>& loaded, std::nullptr_t, int64_t, int, int,
                               Value<T>* values) const {
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i) values[i] = loaded[i];
  }
};

void launch(device::Stream stream, const Plan& plan, Type type, const void* x,
            const SumPair& sums) {
  visit_float(type, [&]<typename T>(T) {
    if (plan.slabs)
      return device::launch(stream, plan.grid,
                            SumSlabs<T>{static_cast<const T*>(x), sums.of[0], *plan.slabs});
    if (plan.short_rows) {
      return device::launch(stream, plan.grid,
                            ShortRows<T>{static_cast<const T*>(x), sums.of[0], int(plan.terms),
                                         ceil_log2(plan.team.divisor())});
    }
    launch_sums(stream, plan, Array<T>{static_cast<const T*>(x)}, sums);
  });
}

}  // namespace jax_ops::reduce
