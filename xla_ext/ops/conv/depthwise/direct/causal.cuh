// The kernels for a causal window of at most kCausalWidth taps: Mamba's convolution. A thread loads
// a slot and the few inputs before it, which its neighbour's load brings to L1. That leaves so few
// instructions that testing each tap against its count costs no time.
#pragma once

#include "ops/conv/depthwise/common/block.cuh"
#include "ops/conv/depthwise/direct/plan.h"

namespace jax_ops::depthwise::direct {

template <typename T, bool kCounted>
struct CausalThread : ChannelBlock<T, kCausalWidth> {
  static constexpr int K = kCausalWidth;

  struct Slot {
    int row, index;  // in the batch, and in the row
    int64_t offset;  // from the channel's first row
  };

  struct Inputs {
    Pack<T, K> before;
    Pack<T, kSpan> own;
    Pack<uint8_t, kSpan> counts;

    JAX_OPS_DEVICE float operator[](int u) const { return u < 0 ? before[K + u] : own[u]; }
  };

  using Base = ChannelBlock<T, K>;
  using Base::conv, Base::arrays, Base::instance;

  const Plan& plan;
  int width;

  JAX_OPS_DEVICE CausalThread(const Convolution& conv, const Plan& plan, const Arrays& arrays)
      : Base(conv, plan, arrays), plan(plan), width(conv.width) {}

  JAX_OPS_DEVICE float weight_at(int lag) const { return this->weights[K - 1 - lag]; }

  JAX_OPS_DEVICE Slot locate(int slot) const {
    const auto [row, index] = plan.slots_per_row.divide(slot);
    return {row, index, this->row_offset(row, conv.length) + uint32_t(index * kSpan)};
  }

  // Where the K elements that end with a row's state begin, within an instance.
  JAX_OPS_DEVICE int64_t state_offset(int row) const {
    return (row * conv.channels + this->channel_tile + 1) * conv.pad - K;
  }

  // Zeros for a slot that does not exist, and for its inputs unless they are `wanted`.
  JAX_OPS_DEVICE Inputs load(const T* x, int slot, Slot at, bool exists, bool wanted) const {
    Inputs inputs{};
    inputs.own.load_if(exists && wanted, x + at.offset);
    if (kCounted)
      inputs.counts.load_if(exists,
                            arrays.taps.template of<uint8_t>(instance) + int64_t{slot} * kSpan);
    if (!JAX_OPS_LIKELY(!arrays.state.data) && exists && at.index == 0) {
      const T* state = arrays.state.template of<T>(instance) + state_offset(at.row);
      JAX_OPS_ROLLED
      for (int i = K + 1 - width; i < K; ++i)
        inputs.before.push(Pack<T, 1>::load(state + i).bits(0));
    }
    inputs.before.load_if(exists && wanted && at.index > 0, x + at.offset - K);
    return inputs;
  }

  // Calls visit(lag, u) for each tap that counts. The others are skipped, not weighted by zero,
  // which would spread a NaN.
  template <typename Visit>
  JAX_OPS_DEVICE void each_tap(const Inputs& inputs, Visit visit) const {
    if constexpr (kCounted) {
      // Byte u % 4 gets a nibble for output u, with a bit for each lag from 1 on. One instruction
      // then turns a byte into predicates.
      constexpr uint32_t kOnes = 0x11111111;
      const uint32_t lags = inputs.counts.words[0] + (inputs.counts.words[1] << 4) - kOnes;
      const uint32_t odd = lags & kOnes, two = lags >> 1 & kOnes;
      const uint32_t bits = device::keep(int((odd | two) + 2 * two + 4 * (odd & two)));
      JAX_OPS_UNROLL
      for (int i = kSpan * K - 1; i >= 0; --i) {
        const int nibble = i / K, lag = i % K;
        if (lag == 0 || bits & 1u << (i - 1)) visit(lag, nibble / 2 + nibble % 2 * 4);
      }
    } else {
      JAX_OPS_UNROLL
      for (int lag = K - 1; lag >= 0; --lag) {
        if (lag > 0 && lag >= width) continue;
        JAX_OPS_UNROLL
        for (int u = 0; u < kSpan; ++u) visit(lag, u);
      }
    }
  }

  JAX_OPS_DEVICE void convolve(const Inputs& inputs, float* sums) const {
    JAX_OPS_UNROLL
    for (int u = 0; u < kSpan; ++u) sums[u] = this->bias;
    each_tap(inputs, [&](int lag, int u) { sums[u] += weight_at(lag) * inputs[u - lag]; });
  }
};

template <typename T, int kCounted>
struct CausalFprop {
  using Thread = CausalThread<T, kCounted>;
  static constexpr int kThreads = kCausalThreads, kMinBlocks = kIsHalf<T> ? 5 : 3;
  static constexpr int kSlots = kCausalSlots;

  Convolution conv;
  Plan plan;
  Arrays arrays;

  JAX_OPS_DEVICE void operator()() const {
    Thread me(conv, plan, arrays);
    const T* x = me.operand(arrays.x, conv.length);
    const int threads = device::thread_count(),
              first = me.part * kSlots * threads + device::thread_index();
    typename Thread::Inputs inputs[kSlots];
    int64_t offsets[kSlots];
    JAX_OPS_UNROLL
    for (int i = 0, slot = first; i < kSlots; ++i, slot += threads) {
      const auto at = me.locate(slot);
      inputs[i] = me.load(x, slot, at, slot < plan.slots, true), offsets[i] = at.offset;
    }
    me.load_parameters();
    float sums[kSlots * kSpan];
    JAX_OPS_UNROLL
    for (int i = 0; i < kSlots; ++i) me.convolve(inputs[i], sums + i * kSpan);
    const auto store = from_registers<T, kSpan>([&](T* y, auto visit) {
      JAX_OPS_UNROLL
      for (int i = 0; i < kSlots; ++i) visit(i, first + i * threads < plan.slots, y + offsets[i]);
    });
    finish<kSlots * kSpan>(arrays.epilogue, sums, store, me.result(arrays.y, conv.length));
  }
};

// A warp goes back through a run of slots, 32 in a pass. Each lane scatters its cotangents into dx,
// and hands what falls before its slot to the lane below, or to the next pass. A run that ends
// within a row first takes the slot after it, for that alone.
template <typename T, int kCounted>
struct CausalBackward {
  using Thread = CausalThread<T, kCounted>;
  static constexpr int kThreads = kCausalThreads, kMinBlocks = kIsHalf<T> ? 3 : 2;
  static constexpr int K = kCausalWidth, kSpilled = K - 1;

  Convolution conv;
  Plan plan;
  Arrays arrays;

  struct Loaded {
    typename Thread::Slot at;
    typename Thread::Inputs x;
    Pack<T, kSpan> dy;
  };

  JAX_OPS_DEVICE void operator()() const {
    Thread me(conv, plan, arrays);
    const T *x = me.operand(arrays.x, conv.length), *dy = me.operand(arrays.dy, conv.length);
    T* dx = me.result(arrays.dx, conv.length);
    const bool activated = !arrays.epilogue.is_bare();
    const int lane = device::thread_index() % kWarp,
              warp = device::from_lane(
                  (me.part * device::thread_count() + device::thread_index()) / kWarp, 0);
    const int begin = least(warp * plan.run, plan.slots), end = least(begin + plan.run, plan.slots);
    const int last = end + (plan.slots_per_row.divide(end).remainder != 0);
    const auto load = [&](int slot) {
      const auto at = me.locate(slot);
      Loaded loaded{at, me.load(x, slot, at, slot < last, activated || arrays.sums.of[0].data), {}};
      loaded.dy.load_if(slot < last, dy + at.offset);
      return loaded;
    };

    int first = begin + (most(last - begin - 1, 0) & -kWarp);
    Loaded next = load(first + lane);
    me.load_parameters();
    float totals[K + 1] = {}, carried[kSpilled] = {};
    JAX_OPS_ROLLED
    for (; first >= begin; first -= kWarp) {
      const Loaded now = next;
      if (first > begin) next = load(first - kWarp + lane);
      float cotangents[kSpan], sums[kSpilled + kSpan];
      JAX_OPS_UNROLL
      for (int u = 0; u < kSpan; ++u) cotangents[u] = now.dy[u];
      if (activated) {
        me.convolve(now.x, sums);
        pull_back<kSpan>(arrays.epilogue, sums, cotangents);
      }
      JAX_OPS_UNROLL
      for (int i = 0; i < kSpilled + kSpan; ++i)
        sums[i] = i < kSpilled || arrays.x.data ? 0 : me.bias;
      me.each_tap(now.x, [&](int lag, int u) {
        if (lag == 0) totals[K] += cotangents[u];
        totals[K - 1 - lag] += cotangents[u] * now.x[u - lag];
        sums[kSpilled + u - lag] += cotangents[u] * me.weight_at(lag);
      });
      const bool owned = first + lane < end, starts_row = now.at.index == 0;
      if (!JAX_OPS_LIKELY(!arrays.dstate) && owned && starts_row) {
        T* dstate =
            static_cast<T*>(arrays.dstate) + me.instance * conv.batch * conv.channels * conv.pad;
        JAX_OPS_ROLLED
        for (int i = K + 1 - me.width; i < K; ++i)
          store_value(dstate + me.state_offset(now.at.row) + i, i == 1   ? sums[0]
                                                                : i == 2 ? sums[1]
                                                                         : sums[2]);
      }
      JAX_OPS_UNROLL
      for (int i = 0; i < kSpilled; ++i) {
        const float handed = device::from_lane(starts_row ? 0 : sums[i], (lane + 1) % kWarp);
        sums[kSpan + i] += lane == kWarp - 1 ? carried[i] : handed;
        carried[i] = handed;
      }
      Pack<T, kSpan>::of(sums + kSpilled).store_if(owned && arrays.dx, dx + now.at.offset);
      if (first < end) continue;
      JAX_OPS_UNROLL
      for (float& total : totals) total = 0;
    }
    me.store_gradients(totals);
  }
};

}  // namespace jax_ops::depthwise::direct
