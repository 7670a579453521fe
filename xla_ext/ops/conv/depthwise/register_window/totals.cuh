#pragma once

#include "ops/conv/depthwise/register_window/walker.cuh"

namespace jax_ops::depthwise::register_window {

// A walking thread's sums for the parameters' gradients.
template <int H, int V>
struct Totals {
  float weights[H + 1][V], bias[V];

  template <typename Thread, int N>
  JAX_OPS_DEVICE void add(const Thread& walker, bool masked, const typename Thread::Counts& counts,
                          const float (&cotangents)[N]) {
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i) bias[i % V] += cotangents[i];
    if (!walker.arrays.sums.of[0].data) return;
    walker.each_tap(masked, counts, [&](int r, int v, int i, int j) {
      weights[r][v] += cotangents[i] * walker.window[j];
    });
  }

  // Adds up the rows of the block. Each warp leaves its totals in the order of the results.
  template <typename Thread>
  JAX_OPS_DEVICE void store(const Thread& walker, bool reversed = false) {
    const Plan& plan = walker.plan;
    const int width = walker.width, tile = V << plan.lane_bits, pitch = tile * (width + 1);
    JAX_OPS_ROLLED
    for (int mask = 1 << plan.lane_bits; mask < kWarp; mask *= 2) {
      JAX_OPS_UNROLL
      for (int v = 0; v < V; ++v) {
        JAX_OPS_UNROLL
        for (int r = 0; r <= H; ++r) weights[r][v] += device::from_lane_xor(weights[r][v], mask);
        bias[v] += device::from_lane_xor(bias[v], mask);
      }
    }
    float* staged = device::shared<float>();
    float* mine = staged + device::thread_index() / kWarp * pitch;
    device::sync_block();
    JAX_OPS_UNROLL
    for (int v = 0; v < V; ++v) {
      if (device::thread_index() % kWarp != walker.lane) break;
      const int c = walker.lane * V + v;
      JAX_OPS_UNROLL
      for (int r = 0; r <= H; ++r) {
        if (r < width) mine[c * width + (reversed ? r : width - 1 - r)] = weights[r][v];
      }
      mine[tile * width + c] = bias[v];
    }
    device::sync_block();
    JAX_OPS_ROLLED
    for (int which = 0; which < 2; ++which) {
      const int count = walker.block_channels() * (which ? 1 : width);
      if (!walker.arrays.sums.of[which].data) continue;
      for (int i = device::thread_index(); i < count; i += kBlockThreads) {
        float total = 0;
        JAX_OPS_UNROLL
        for (int warp = 0; warp < kBlockThreads / kWarp; ++warp)
          total += staged[warp * pitch + which * tile * width + i];
        walker.store_gradient(which, walker.first_channel, i, total);
      }
    }
  }
};

}  // namespace jax_ops::depthwise::register_window
