// The elements around a slot that its taps meet: those of x forward, and those of dy backward. What
// lies outside the row is zero.
//
// Each window calls visit(place, u, the element, whether it exists) for each tap of each of the
// slot's positions.
#pragma once

#include "device/pack.cuh"
#include "ops/conv/depthwise/direct/plan.h"

namespace jax_ops::depthwise::direct {

// Every tap lies within kReach of its output, and the neighbouring threads bring those elements to
// L1. With no halo, gap or exchange, that takes about half the instructions of warp_shuffle.
template <typename T, int kReach, bool kBackward>
struct NearWindow {
  static constexpr int V = kVectorOf<T>, kPlaces = 2 * kReach + 1;
  static constexpr int kMinBlocks = !kBackward ? 7 : kReach <= 4 ? 6 : 4;
  static constexpr bool kIsSmall = true;  // registers can hold the next one too

  Pack<T, kReach> before = {}, after = {};
  Pack<T, V> own;

  static JAX_OPS_DEVICE int64_t out_length(const Convolution& conv) { return conv.length; }

  static JAX_OPS_DEVICE bool exists(const Convolution& conv, int position, int i) {
    return i < 0 ? position > 0 : i < V || position < int(conv.length) - V;
  }

  // `from` is the element at the slot's own position.
  JAX_OPS_DEVICE NearWindow(const Convolution& conv, const T* from, int position)
      : own(Pack<T, V>::load(from)) {
    before.load_if(exists(conv, position, -1), from - kReach);
    after.load_if(exists(conv, position, V), from + V);
  }

  template <typename Visit>
  JAX_OPS_DEVICE void each_tap(const Convolution& conv, const Places& places, int position,
                               Visit visit) const {
    float values[V + 2 * kReach];
    JAX_OPS_UNROLL
    for (int i = -kReach; i < V + kReach; ++i)
      values[kReach + i] = i < 0 ? before[kReach + i] : i < V ? own[i] : after[i - V];
    JAX_OPS_UNROLL
    for (int place = 0; place < kPlaces; ++place) {
      if (!places.in_use(place)) continue;
      JAX_OPS_UNROLL
      for (int u = 0; u < V; ++u) {
        const int i = u + (kBackward ? kReach - place : place - kReach);
        visit(place, u, values[kReach + i], exists(conv, position, i));
      }
    }
  }
};

// Every tap lies a whole number of vectors from its output, and all but the first use of a vector
// hit the caches.
template <typename T, bool kBackward>
struct SpacedWindow {
  static constexpr int V = kVectorOf<T>, kPlaces = kSpacedWidth, kMinBlocks = kBackward ? 6 : 8;
  static constexpr bool kIsSmall = false;

  Pack<T, V> taps[kPlaces], own = {};

  static JAX_OPS_DEVICE int64_t out_length(const Convolution& conv) { return conv.out_length; }

  static JAX_OPS_DEVICE int distance(const Convolution& conv, int tap) {
    return (tap * int(conv.dilation) - int(conv.pad)) * (kBackward ? -1 : 1);
  }

  static JAX_OPS_DEVICE bool exists(const Convolution& conv, int position) {
    return unsigned(position) < unsigned(kBackward ? conv.out_length : conv.length);
  }

  JAX_OPS_DEVICE SpacedWindow(const Convolution& conv, const T* from, int position) {
    JAX_OPS_UNROLL
    for (int tap = 0; tap < kPlaces; ++tap) {
      if (tap >= int(conv.width)) break;
      taps[tap] = {};
      taps[tap].load_if(exists(conv, position + distance(conv, tap)), from + distance(conv, tap));
    }
    if (kBackward) own.load_if(exists(conv, position), from);
  }

  template <typename Visit>
  JAX_OPS_DEVICE void each_tap(const Convolution& conv, const Places&, int position,
                               Visit visit) const {
    JAX_OPS_UNROLL
    for (int tap = 0; tap < kPlaces; ++tap) {
      if (tap >= int(conv.width)) break;
      if (kBackward && !exists(conv, position + distance(conv, tap))) continue;
      JAX_OPS_UNROLL
      for (int u = 0; u < V; ++u) visit(tap, u, taps[tap][u], true);
    }
  }
};

}  // namespace jax_ops::depthwise::direct
