// What the forward and the backward walk share.
//
// A thread owns V adjacent channels and walks along the positions in steps of one dilation, U steps
// at a time, so a warp reads whole cache lines and the last H inputs stay in registers. Taps are
// counted back from the newest input: tap r of step u reads window[H + u - r].
#pragma once

#include "device/activation.cuh"
#include "device/pack.cuh"
#include "ops/depthwise/plan.h"

namespace jax_ops::depthwise {

// A thread's path through one array. Steps outside [begin, end) read as zero and are not written.
template <typename T, int V>
struct Path {
  T* origin;
  int step, begin, end;

  JAX_OPS_DEVICE bool covers(int first, int count) const {
    return first >= begin && first + count <= end;
  }

  JAX_OPS_DEVICE T* at(int index) const { return origin + int64_t{index} * step; }

  template <int N>
  JAX_OPS_DEVICE void load(int first, Pack<T, V> (&packs)[N]) const {
    const T* from = at(first);
    if (JAX_OPS_LIKELY(covers(first, N))) {
      JAX_OPS_UNROLL
      for (int i = 0; i < N; ++i) packs[i] = Pack<T, V>::load(from + int64_t{i} * step);
    } else {
      JAX_OPS_UNROLL
      for (int i = 0; i < N; ++i) {
        packs[i] = covers(first + i, 1) ? Pack<T, V>::load(from + int64_t{i} * step) : Pack<T, V>{};
      }
    }
  }

  template <int N>
  JAX_OPS_DEVICE void store(int first, const float* values) const {
    T* to = at(first);
    if (JAX_OPS_LIKELY(covers(first, N))) {
      JAX_OPS_UNROLL
      for (int i = 0; i < N; ++i) Pack<T, V>::of(values + i * V).store(to + int64_t{i} * step);
    } else {
      JAX_OPS_UNROLL
      for (int i = 0; i < N; ++i) {
        if (covers(first + i, 1)) Pack<T, V>::of(values + i * V).store(to + int64_t{i} * step);
      }
    }
  }
};

template <typename T, int kMinWidth, int H, int V, int U>
class Walker {
 public:
  using Inputs = Pack<T, V>[U];

  struct Item {
    int64_t row;       // in the batch
    int64_t position;  // of step 0
    int steps;         // that the item owns
    bool first_run;
  };

  const Convolution& conv;
  const WalkPlan& plan;
  const Arrays& arrays;
  int group, part, lane, row, rows, width;
  int first_channel, channel;
  float weights[H + 1][V], bias[V], window[(H + U) * V];

  JAX_OPS_DEVICE Walker(const Convolution& conv, const WalkPlan& plan, const Arrays& arrays)
      : conv(conv), plan(plan), arrays(arrays), width(static_cast<int>(conv.width)) {
    const auto [rest, tile] = plan.channel_tiles.divide(device::block_index());
    const auto [quotient, remainder] = plan.blocks_per_tile.divide(rest);
    group = quotient, part = remainder;
    lane = device::thread_index() & ((1 << plan.lane_bits) - 1);
    row = device::thread_index() >> plan.lane_bits, rows = kWalkThreads >> plan.lane_bits;
    first_channel = (tile << plan.lane_bits) * V, channel = first_channel + lane * V;
  }

  JAX_OPS_DEVICE int block_channels() const {
    return least(V << plan.lane_bits, static_cast<int>(conv.channels) - first_channel);
  }

  // The block reads its weights in order and turns them in shared memory; the bias is one more tap.
  JAX_OPS_DEVICE void load_parameters() {
    float* staged = device::shared<float>();
    const int pitch = (V << plan.lane_bits) + V, count = block_channels();
    const int64_t start = group * arrays.weight.group_stride + int64_t{first_channel} * width;
    constexpr int kRounds = ceil_div((H + 1) * V * kWarp, kWalkThreads);
    float fetched[kRounds], offset = 0;
    const int me = device::thread_index();
    JAX_OPS_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      const int index = least(me + i * kWalkThreads, count * width - 1);
      fetched[i] = load_as<float>(arrays.weight.data, arrays.weight.type, start + index);
    }
    if (arrays.bias.data && me < count) {
      offset = load_as<float>(arrays.bias.data, arrays.bias.type,
                              group * arrays.bias.group_stride + first_channel + me);
    }
    JAX_OPS_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      const auto [c, k] = plan.width.divide(me + i * kWalkThreads);
      if (c < count) staged[(width - 1 - k) * pitch + c] = fetched[i];
    }
    if (me < count) staged[width * pitch + me] = offset;
    device::sync_block();
    const auto unstage = [&](int r, float* to) {
      const auto pack = Pack<float, V>::load_shared(staged + r * pitch + lane * V);
      JAX_OPS_UNROLL
      for (int v = 0; v < V; ++v) to[v] = pack[v];
    };
    JAX_OPS_UNROLL
    for (int r = 0; r <= H; ++r) unstage(least(r, width), weights[r]);
    unstage(width, bias);
  }

  JAX_OPS_DEVICE bool has(int64_t index) const {
    return index < plan.items && channel < conv.channels;
  }

  JAX_OPS_DEVICE Item item(int64_t index) const {
    const auto [rest, phase] = plan.phases.divide(index);
    const auto [batch_row, run] = plan.runs.divide(rest);
    const int64_t position = plan.origin + phase + run * plan.run * conv.dilation;
    const int steps = least<int64_t>(plan.dilation.steps_below(plan.end - position), plan.run);
    return {batch_row, position, steps, run == 0};
  }

  // The steps [begin, end) of an item, as far as they lie in an array of rows of `length`, in
  // which step 0 is at `position`.
  JAX_OPS_DEVICE Path<T, V> path(const T* data, int64_t length, const Item& item, int64_t position,
                                 int begin, int end) const {
    const int64_t first = position + begin * conv.dilation;
    const auto steps_to = [&](int64_t limit) {
      return begin + static_cast<int>(
                         least<int64_t>(plan.dilation.steps_below(limit - first), end - begin));
    };
    return {const_cast<T*>(data) + (item.row * length + position) * conv.channels + channel,
            static_cast<int>(conv.dilation * conv.channels), steps_to(0), steps_to(length)};
  }

  JAX_OPS_DEVICE int64_t output_of(const Item& item) const {
    return item.position - conv.reach() + conv.pad;
  }

  JAX_OPS_DEVICE T* result(void* data, int64_t length) const {
    return static_cast<T*>(data) + group * conv.batch * length * conv.channels;
  }

  // The H inputs before step 0, from x or the state.
  JAX_OPS_DEVICE void load_history(const Item& item, const Path<T, V>& x,
                                   Pack<T, V> (&history)[H]) const {
    x.load(-H, history);
    if (JAX_OPS_LIKELY(!arrays.state.data)) return;
    const auto state =
        path(arrays.state.of<T>(group), conv.pad, item, item.position + conv.pad, -H, 0);
    JAX_OPS_UNROLL
    for (int i = 0; i < H; ++i) {
      if (state.covers(i - H, 1)) history[i] = Pack<T, V>::load(state.at(i - H));
    }
  }

  template <int N>
  static JAX_OPS_DEVICE void unpack(const Pack<T, V> (&packs)[N], float* to) {
    JAX_OPS_UNROLL
    for (int i = 0; i < N * V; ++i) to[i] = packs[i / V][i % V];
  }

  static JAX_OPS_DEVICE void shift(float (&values)[(H + U) * V]) {
    JAX_OPS_UNROLL
    for (int i = 0; i < H * V; ++i) values[i] = values[i + U * V];
  }

  // How many taps count at each step from `step` on: none where `outputs` has no such step.
  // Returns whether any count is short of the width.
  JAX_OPS_DEVICE bool count_taps(const Item& item, const Path<T, V>& outputs, int step,
                                 int (&counts)[U]) const {
    const uint8_t* taps = arrays.taps.of<uint8_t>(group) + item.row * conv.out_length +
                          output_of(item) + step * conv.dilation;
    int fewest = width;
    JAX_OPS_UNROLL
    for (int u = 0; u < U; ++u, taps += conv.dilation) {
      counts[u] = !outputs.covers(step + u, 1) ? 0 : arrays.taps.data ? load_value(taps) : width;
      fewest = least(fewest, counts[u]);
    }
    return fewest < width;
  }

  // Calls visit(r, v, i, j) for each tap r that counts, of each output i = u * V + v, whose input
  // is window[j]. Taps past the width are skipped, not weighted by zero, which would spread a NaN.
  template <typename Visit>
  JAX_OPS_DEVICE void each_tap(bool masked, const int (&counts)[U], Visit visit) const {
    const auto run = [&]<bool kMasked>(std::bool_constant<kMasked>) {
      JAX_OPS_UNROLL
      for (int r = 0; r <= H; ++r) {
        if (r >= kMinWidth && r >= width) break;
        JAX_OPS_UNROLL
        for (int i = 0; i < U * V; ++i) {
          if (!kMasked || r < counts[i / V]) visit(r, i % V, i, i + (H - r) * V);
        }
      }
    };
    JAX_OPS_LIKELY(!masked) ? run(std::false_type{}) : run(std::true_type{});
  }

  JAX_OPS_DEVICE void convolve(bool masked, const int (&counts)[U], float (&sums)[U * V]) const {
    JAX_OPS_UNROLL
    for (int i = 0; i < U * V; ++i) sums[i] = bias[i % V];
    each_tap(masked, counts,
             [&](int r, int v, int i, int j) { sums[i] += weights[r][v] * window[j]; });
  }
};

}  // namespace jax_ops::depthwise
