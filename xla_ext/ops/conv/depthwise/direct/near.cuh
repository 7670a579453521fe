// Channels first, 16-bit rows of whole vectors, and every tap within kReach of its output. A block
// has one channel. A thread loads a vector and the elements around it, which its neighbours bring
// to L1. With no halo, gap or exchange, that takes about half of the slide's instructions.
#pragma once

#include "ops/conv/depthwise/direct/plan.h"
#include "ops/conv/epilogue.cuh"
#include "ops/reduce/team.cuh"

namespace jax_ops::depthwise::direct {

// The weights sit in fixed places, one for each offset from -kReach to kReach.
template <typename T, int kReach>
class Near {
 public:
  static constexpr int V = kVectorOf<T>, kPlaces = 2 * kReach + 1;

  struct Slot {
    int position;    // in its row
    int64_t offset;  // from the channel's first row
  };

  // Zero where it lies outside the row.
  struct Window {
    Pack<T, kReach> before, after;
    Pack<T, V> own;

    JAX_OPS_DEVICE float operator[](int i) const {
      return i < 0 ? before[kReach + i] : i < V ? own[i] : after[i - V];
    }
  };

  const Convolution& conv;
  const NearPlan& plan;
  int instance, channel, part;
  float weights[kPlaces], bias;

  JAX_OPS_DEVICE Near(const Convolution& conv, const NearPlan& plan) : conv(conv), plan(plan) {
    const auto [rest, c] = plan.channels.divide(device::block_index());
    const auto [quotient, remainder] = plan.blocks_per_channel.divide(rest);
    channel = c, instance = quotient, part = remainder;
  }

  JAX_OPS_DEVICE bool in_use(int place) const { return plan.places >> place & 1; }

  JAX_OPS_DEVICE int tap_at(int place) const {
    return plan.dilation.quotient(most(place - kReach + int(conv.pad), 0));
  }

  JAX_OPS_DEVICE const T* operand(const Operand& array) const {
    return device::keep(array.of<T>(instance) + channel * conv.length);
  }

  JAX_OPS_DEVICE T* result(void* data) const {
    return device::keep(static_cast<T*>(data) +
                        (instance * conv.batch * conv.channels + channel) * conv.length);
  }

  // Whether element i of a slot's window lies in the row.
  JAX_OPS_DEVICE bool exists(Slot slot, int i) const {
    return i < 0 ? slot.position > 0 : i < V || slot.position < int(conv.length) - V;
  }

  JAX_OPS_DEVICE Window load(const T* data, Slot slot) const {
    Window window{};
    data += slot.offset;
    window.own = Pack<T, V>::load(data);
    window.before.load_if(exists(slot, -1), data - kReach);
    window.after.load_if(exists(slot, V), data + V);
    return window;
  }

  // Calls visit(place, u) for each place in use. The others are skipped, not weighted by zero,
  // which would spread a NaN.
  template <typename Visit>
  JAX_OPS_DEVICE void each_tap(Visit visit) const {
    JAX_OPS_UNROLL
    for (int place = 0; place < kPlaces; ++place) {
      if (!in_use(place)) continue;
      JAX_OPS_UNROLL
      for (int u = 0; u < V; ++u) visit(place, u);
    }
  }

  // Calls use(slot, load(slot)) for each of the thread's slots, with the next one in flight and
  // the one after that, at the offset given to `hint`, on its way to L2.
  template <typename Load, typename Hint, typename Use>
  JAX_OPS_DEVICE void run(const Arrays& arrays, Load load, Hint hint, Use use) {
    const int threads = device::thread_count(),
              end = least((part + 1) * plan.vectors_per_block, plan.vectors);
    int index = part * plan.vectors_per_block + device::thread_index();
    Slot next = locate(least(index, end - 1));
    auto loaded = load(next);
    load_parameters(arrays);
    JAX_OPS_ROLLED
    for (; index < end; index += threads) {
      const Slot slot = next;
      const auto current = loaded;
      if (index + threads < end) loaded = load(next = locate(index + threads));
      if (plan.prefetches && index + 2 * threads < end) hint(locate(index + 2 * threads).offset);
      use(slot, current);
    }
  }

 private:
  JAX_OPS_DEVICE Slot locate(int index) const {
    const auto [row, vector] = plan.vectors_per_row.divide(index);
    return {vector * V, int64_t(uint32_t(row) * uint64_t(plan.row_pitch) + uint32_t(vector * V))};
  }

  // Each lane fetches one weight, and then tells the others.
  JAX_OPS_DEVICE void load_parameters(const Arrays& arrays) {
    const int64_t start = instance * arrays.weight.instance_stride + channel * conv.width;
    bias = load_bias<float>(arrays.bias, instance, channel);
    const int tap = least<int>(tap_at(device::thread_index() % kWarp), conv.width - 1);
    const float mine = load_as<float>(arrays.weight.data, arrays.weight.type, start + tap);
    JAX_OPS_UNROLL
    for (int place = 0; place < kPlaces; ++place) weights[place] = device::from_lane(mine, place);
  }
};

template <typename T, int kShape>
struct NearFprop {
  static constexpr int kReach = kNearReaches[kShape], V = kVectorOf<T>;
  static constexpr int kThreads = kSpacedThreads, kMinBlocks = 7;

  Convolution conv;
  NearPlan plan;
  Arrays arrays;

  JAX_OPS_DEVICE void operator()() const {
    Near<T, kReach> me(conv, plan);
    const T* x = me.operand(arrays.x);
    T* y = me.result(arrays.y);
    const auto load = [&](auto slot) { return me.load(x, slot); };
    const auto hint = [&](int64_t offset) { device::prefetch(x + offset); };
    me.run(arrays, load, hint, [&](auto slot, const auto& window) {
      float inputs[V + 2 * kReach], sums[V];
      JAX_OPS_UNROLL
      for (int i = 0; i < V + 2 * kReach; ++i) inputs[i] = window[i - kReach];
      JAX_OPS_UNROLL
      for (float& sum : sums) sum = me.bias;
      me.each_tap([&](int place, int u) { sums[u] += me.weights[place] * inputs[u + place]; });
      activate<V>(conv.activation, sums);
      Pack<T, V>::of(sums).store(y + slot.offset);
    });
  }
};

// With no activation. A thread has a vector of x, and one window of dy serves both gradients.
template <typename T, int kShape>
struct NearBackward {
  static constexpr int kReach = kNearReaches[kShape], V = kVectorOf<T>;
  static constexpr int kThreads = kSpacedThreads, kMinBlocks = kReach <= 4 ? 6 : 4;
  using Thread = Near<T, kReach>;
  static constexpr int kPlaces = Thread::kPlaces;

  Convolution conv;
  NearPlan plan;
  Arrays arrays;

  struct Loaded {
    typename Thread::Window dy;
    Pack<T, V> x;
  };

  // totals[kPlaces] is the bias's.
  JAX_OPS_DEVICE void store_totals(const Thread& me, const float (&totals)[kPlaces + 1]) const {
    const int threads = device::thread_count();
    float* staged = device::shared<float>();
    JAX_OPS_UNROLL
    for (int place = 0; place <= kPlaces; ++place)
      staged[place * threads + device::thread_index()] = totals[place];
    device::sync_block();
    const int64_t channel = me.instance * conv.channels + me.channel;
    JAX_OPS_ROLLED
    for (int place = device::thread_index() / kWarp; place <= kPlaces; place += threads / kWarp) {
      const bool is_bias = place == kPlaces;
      const reduce::Sums& sums = arrays.sums.of[is_bias];
      if (!sums.data || !(is_bias || me.in_use(place))) continue;
      float total = 0;
      for (int i = device::thread_index() % kWarp; i < threads; i += kWarp)
        total += staged[place * threads + i];
      total = reduce::sum_lanes(total);
      if (device::thread_index() % kWarp == 0)
        reduce::store_sum(sums, me.part,
                          is_bias ? channel : channel * conv.width + me.tap_at(place), total);
    }
  }

  JAX_OPS_DEVICE void operator()() const {
    Thread me(conv, plan);
    const T *x = me.operand(arrays.x), *dy = me.operand(arrays.dy);
    T* dx = me.result(arrays.dx);
    const bool wants_weights = arrays.sums.of[0].data;
    float totals[kPlaces + 1] = {};
    const auto load = [&](auto slot) {
      Loaded loaded{me.load(dy, slot), {}};
      loaded.x.load_if(wants_weights, x + slot.offset);
      return loaded;
    };
    const auto hint = [&](int64_t offset) {
      device::prefetch(dy + offset);
      if (wants_weights) device::prefetch(x + offset);
    };
    me.run(arrays, load, hint, [&](auto slot, const Loaded& loaded) {
      float cotangents[V + 2 * kReach], inputs[V], sums[V];
      JAX_OPS_UNROLL
      for (int i = 0; i < V + 2 * kReach; ++i) cotangents[i] = loaded.dy[i - kReach];
      JAX_OPS_UNROLL
      for (int u = 0; u < V; ++u) {
        inputs[u] = loaded.x[u], sums[u] = arrays.x.data ? 0 : me.bias;
        totals[kPlaces] += cotangents[kReach + u];
      }
      me.each_tap([&](int place, int u) {
        const int i = u + kReach - place;
        sums[u] += me.weights[place] * cotangents[kReach + i];
        // Where there is no output, a NaN in x must meet nothing.
        if (me.exists(slot, i)) totals[place] += inputs[u] * cotangents[kReach + i];
      });
      Pack<T, V>::of(sums).store_if(arrays.dx != nullptr, dx + slot.offset);
    });
    store_totals(me, totals);
  }
};

}  // namespace jax_ops::depthwise::direct
