#pragma once

#include "ops/depthwise/walk.cuh"
#include "ops/reduce/team.cuh"

namespace jax_ops::depthwise {

// Each output's cotangent is scattered into a second window, of input gradients, and a gradient is
// complete when it leaves that window. So an item walks H steps past its own, for dx alone.
template <typename T, int kShape>
struct WalkBackward {
  static constexpr int H = kWalkBackward[kShape].history, V = kWalkBackward[kShape].channels;
  static constexpr int U = kWalkBackward[kShape].steps, kMinWidth = kWalkBackward[kShape].min_width;
  static constexpr int kThreads = kWalkThreads, kMinBlocks = kWalkBackward[kShape].min_blocks;
  using Thread = Walker<T, kMinWidth, H, V, U>;

  Convolution conv;
  WalkPlan plan;
  Arrays arrays;

  struct Totals {
    float weights[H + 1][V], bias[V];
  };

  JAX_OPS_DEVICE void walk(Thread& walker, const typename Thread::Item& item,
                           Totals& totals) const {
    const bool activated = conv.activation.kind != Activation::kNone;
    const bool wants_weights = arrays.sums.of[0].data, wants_inputs = arrays.dx || arrays.dstate;
    const int last = item.steps + (wants_inputs ? H : 0);
    const int loaded = (last + U - 1) / U * U;
    const auto x =
        walker.path(arrays.x.of<T>(walker.group), activated || wants_weights ? conv.length : 0,
                    item, item.position, -H, loaded);
    const auto dy = walker.path(arrays.dy.of<T>(walker.group), conv.out_length, item,
                                walker.output_of(item), 0, loaded);
    const auto dx = walker.path(walker.result(arrays.dx, conv.length), conv.length, item,
                                item.position, 0, arrays.dx ? item.steps : 0);

    Pack<T, V> history[H], next_x[U], next_dy[U];
    walker.load_history(item, x, history);
    x.load(0, next_x);
    dy.load(0, next_dy);
    walker.unpack(history, walker.window);
    float scattered[(H + U) * V] = {};

    JAX_OPS_ROLLED
    for (int step = 0; step < last; step += U) {
      float cotangents[U * V];
      walker.unpack(next_x, walker.window + H * V);
      walker.unpack(next_dy, cotangents);
      if (step + U < last) {
        x.load(step + U, next_x);
        dy.load(step + U, next_dy);
      }
      Pack<uint8_t, U> counts{};
      const bool masked =
          (arrays.taps.data || !dy.covers(step, U)) && walker.count_taps(item, dy, step, counts);
      if (activated) {
        float sums[U * V];
        walker.convolve(masked, counts, sums);
        pull_back<U * V>(conv.activation, sums, cotangents);
      }
      if (step < item.steps) {
        JAX_OPS_UNROLL
        for (int i = 0; i < U * V; ++i) totals.bias[i % V] += cotangents[i];
        if (wants_weights) {
          walker.each_tap(masked, counts, [&](int r, int v, int i, int j) {
            totals.weights[r][v] += cotangents[i] * walker.window[j];
          });
        }
      }
      if (wants_inputs) {
        JAX_OPS_UNROLL
        for (int i = H * V; i < (H + U) * V; ++i)
          scattered[i] = arrays.x.data ? 0 : walker.bias[i % V];
        walker.each_tap(masked && arrays.taps.data, counts, [&](int r, int v, int i, int j) {
          scattered[j] += cotangents[i] * walker.weights[r][v];
        });
        dx.template store<U>(step - H, scattered);
        if (!JAX_OPS_LIKELY(!arrays.dstate || !item.first_run || step >= H)) {
          walker
              .path(walker.result(arrays.dstate, conv.pad), conv.pad, item,
                    item.position + conv.pad, -H, 0)
              .template store<U>(step - H, scattered);
        }
        walker.shift(scattered);
      }
      walker.shift(walker.window);
    }
  }

  // Adds up the rows of the block. Each warp leaves its totals in the order of the results.
  JAX_OPS_DEVICE void store_totals(const Thread& walker, Totals& totals) const {
    const int width = walker.width, tile = V << plan.lane_bits, pitch = tile * (width + 1);
    JAX_OPS_ROLLED
    for (int mask = 1 << plan.lane_bits; mask < kWarp; mask *= 2) {
      JAX_OPS_UNROLL
      for (int v = 0; v < V; ++v) {
        JAX_OPS_UNROLL
        for (int r = 0; r <= H; ++r)
          totals.weights[r][v] += device::from_lane_xor(totals.weights[r][v], mask);
        totals.bias[v] += device::from_lane_xor(totals.bias[v], mask);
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
        if (r < width) mine[c * width + width - 1 - r] = totals.weights[r][v];
      }
      mine[tile * width + c] = totals.bias[v];
    }
    device::sync_block();
    JAX_OPS_ROLLED
    for (int which = 0; which < 2; ++which) {
      const int each = which ? 1 : width, count = walker.block_channels() * each;
      const int64_t first = (walker.group * conv.channels + walker.first_channel) * each;
      if (!arrays.sums.of[which].data) continue;
      for (int i = device::thread_index(); i < count; i += kThreads) {
        float total = 0;
        JAX_OPS_UNROLL
        for (int warp = 0; warp < kThreads / kWarp; ++warp)
          total += staged[warp * pitch + which * tile * width + i];
        reduce::store_sum(arrays.sums.of[which], walker.part, first + i, total);
      }
    }
  }

  JAX_OPS_DEVICE void operator()() const {
    Thread walker(conv, plan, arrays);
    walker.load_parameters();
    Totals totals{};
    JAX_OPS_ROLLED
    for (int index = walker.part * walker.rows + walker.row; walker.has(index);
         index += plan.parts * walker.rows) {
      walk(walker, walker.item(index), totals);
    }
    store_totals(walker, totals);
  }
};

}  // namespace jax_ops::depthwise
