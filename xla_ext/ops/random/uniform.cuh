#pragma once

#include <cmath>

#include "device/gather.cuh"
#include "ops/random/philox.cuh"
#include "ops/random/share.cuh"

namespace jax_ops::random {

// Every rounding is downward. A value then stays under its upper bound with no clamp, and each
// representable value is as likely as the gap above it is wide.
template <typename T, bool kBoundsVary>
struct Uniform {
  static constexpr int kThreads = random::kThreads, kMinBlocks = 3;
  static constexpr int N = kVectorOf<T>;
  using V = Value<T>;
  using Draw = std::conditional_t<kIsHalf<T>, uint16_t, typename Pack<T, 1>::Bits>;

  Plan plan;
  Draws draws;
  UniformArrays arrays;

  struct Range {
    V low, width, scale;

    // A range too wide for V is worked at half size.
    JAX_OPS_DEVICE Range(V from, V to) : scale(to - from < V(INFINITY) ? 1 : 2) {
      const V shrink = scale == 1 ? 1 : 0.5;
      low = from * shrink;
      width = to < from ? 0 : to * shrink - low;
    }

    JAX_OPS_DEVICE V at(V unit) const { return device::fma_down(unit, width, low) * scale; }
  };

  static JAX_OPS_DEVICE V unit(const Pack<Draw, N>& drawn, int i) {
    if constexpr (kIsHalf<T>) {
      // The draw becomes the low mantissa bits of 128, where one bit is worth 2^-16.
      const uint32_t bits = device::pick_bytes(drawn.words[i / 2], 0x4300, i % 2 ? 0x5432 : 0x5410);
      return device::as_float(bits) - 128.f;
    } else if constexpr (sizeof(T) == 4) {
      return (drawn.bits(i) >> 8) * 0x1p-24f;
    } else {
      return (drawn.bits(i) >> 11) * 0x1p-53;
    }
  }

  template <bool kSigned = true>
  static JAX_OPS_DEVICE Pack<T, N> round_down(const V (&values)[N]) {
    Pack<T, N> pack{};
    if constexpr (std::is_same_v<T, bf16>) {
      const auto lowered = [](uint32_t bits) {
        return kSigned ? bits + (bits >> 31) * 0xffff : bits;
      };
      JAX_OPS_UNROLL
      for (int i = 0; i < N; i += 2) {
        pack.words[i / 2] = device::pick_bytes(lowered(device::as_bits(values[i])),
                                               lowered(device::as_bits(values[i + 1])), 0x7632);
      }
    } else if constexpr (std::is_same_v<T, f16>) {
      JAX_OPS_UNROLL
      for (int i = 0; i < N; ++i) pack.set_bits(i, device::round_down_f16(values[i]));
    } else {
      pack = Pack<T, N>::of(values);
    }
    return pack;
  }

  static JAX_OPS_DEVICE V first_of(const Bound& bound, int64_t instance) {
    if (!bound.data) return static_cast<V>(bound.constant);
    return load_value(static_cast<const T*>(bound.data) + instance * bound.instance_stride);
  }

  static JAX_OPS_DEVICE void load_bound(const Bound& bound, int64_t instance, int64_t element,
                                        int count, V (&values)[N]) {
    Pack<T, N> pack{};
    if (bound.data) {
      const T* data = static_cast<const T*>(bound.data) + instance * bound.instance_stride;
      pack = load_broadcast<N>(data, bound.layout, {bound.layout, element}, count);
    }
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i) values[i] = bound.data ? pack[i] : static_cast<V>(bound.constant);
  }

  JAX_OPS_DEVICE void operator()() const {
    const Share<N> share(plan);
    if (share.instance >= plan.instances) return;
    const Philox<Draw, kUniformTag> stream(draws, share.instance);
    const Range range(first_of(arrays.low, share.instance), first_of(arrays.high, share.instance));
    T* y = static_cast<T*>(arrays.y) + share.instance * plan.elements;
    const bool straight = stream.is_straight() && range.scale == 1 && Pack<T, N>::aligned(y);
    if (JAX_OPS_LIKELY(!kBoundsVary && straight && share.is_full(plan, kUniformChunks))) {
      const auto run = [&]<bool kSigned>(std::bool_constant<kSigned>) {
        JAX_OPS_UNROLL
        for (int c = 0; c < kUniformChunks; ++c) {
          const Pack<Draw, N> drawn = stream.draw_straight(share.first, c * kThreads);
          V values[N];
          JAX_OPS_UNROLL
          for (int i = 0; i < N; ++i)
            values[i] = device::fma_down(unit(drawn, i), range.width, range.low);
          round_down<kSigned>(values).store(y + share.first + c * kThreads * N);
        }
      };
      return std::is_same_v<T, bf16> && range.low < 0 ? run(std::true_type{})
                                                      : run(std::false_type{});
    }
    const int64_t end = least(share.first + plan.chunks * share.step, plan.elements);
    JAX_OPS_ROLLED
    for (int64_t element = share.first; element < end; element += share.step) {
      const int count =
          element + N <= plan.elements ? N : static_cast<int>(plan.elements - element);
      const Pack<Draw, N> drawn = stream.draw(element, count);
      V values[N], low[N], high[N];
      if constexpr (kBoundsVary) {
        load_bound(arrays.low, share.instance, element, count, low);
        load_bound(arrays.high, share.instance, element, count, high);
      }
      JAX_OPS_UNROLL
      for (int i = 0; i < N; ++i) {
        values[i] = (kBoundsVary ? Range(low[i], high[i]) : range).at(unit(drawn, i));
      }
      store_chunk(y + element, count, round_down(values));
    }
  }
};

}  // namespace jax_ops::random
