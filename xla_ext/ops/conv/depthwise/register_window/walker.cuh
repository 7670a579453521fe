// What the walks share.
//
// A thread owns V adjacent channels and walks along the positions in steps of one dilation, U steps
// at a time, so a warp reads whole cache lines and the last H inputs stay in registers. Taps are
// counted back from the newest input: tap r of step u reads window[H + u - r].
#pragma once

#include "ops/conv/depthwise/common/block.cuh"
#include "ops/conv/depthwise/register_window/plan.h"

namespace jax_ops::depthwise::register_window {

// A thread's path through one array. Steps outside [begin, end) read as zero and are not written.
template <typename T, int V>
struct Path {
  T* origin;
  int64_t step_bytes;
  int begin, end;

  JAX_OPS_DEVICE bool covers(int first, int count) const {
    return first >= begin && first + count <= end;
  }

  // Calls visit(i, exists, address) for steps [first, first + N).
  template <int N, typename Visit>
  JAX_OPS_DEVICE void each(int first, Visit visit) const {
    T* address = device::advanced(origin, first * step_bytes);
    if (JAX_OPS_LIKELY(covers(first, N))) {
      JAX_OPS_UNROLL
      for (int i = 0; i < N; ++i, address = device::advanced(address, step_bytes))
        visit(i, std::true_type{}, address);
    } else {
      const int from = device::keep(begin - first), to = device::keep(end - first);
      JAX_OPS_UNROLL
      for (int i = 0; i < N; ++i, address = device::advanced(address, step_bytes))
        visit(i, from <= i && i < to, address);
    }
  }

  template <int N>
  JAX_OPS_DEVICE void load(int first, Pack<T, V> (&packs)[N]) const {
    each<N>(first, [&](int i, auto exists, const T* from) {
      packs[i] = {};
      packs[i].load_if(exists, from);
    });
  }

  // Lanes with adjacent channels share sectors, so each asks for just one of the N steps.
  template <int N>
  JAX_OPS_DEVICE void prefetch(int first) const {
    const int step = first + device::thread_index() % N;
    if (covers(step, 1)) device::prefetch(device::advanced(origin, step * step_bytes));
  }

  template <int N>
  JAX_OPS_DEVICE void store(int first, const float* values) const {
    each<N>(first, [&](int i, auto exists, T* to) {
      Pack<T, V>::of(values + i * V).store_if(exists, to);
    });
  }
};

// With channels first, a block has one channel, and adjacent threads take adjacent phases of the
// dilation instead.
template <typename T, int kMinWidth, int H, int V, int U>
class Walker : public Block {
 public:
  using Counts = Pack<uint8_t, U>;
  static constexpr bool kOldestFirst = kMinWidth <= kSameBitsWidth;

  struct Item {
    int row;       // in the batch
    int position;  // of step 0
    int steps;     // that the item owns
    bool first_run;
  };

  const Plan& plan;
  int lane, row, rows, width;
  int first_channel, channel;
  float weights[H + 1][V], bias[V], window[(H + U) * V];

  JAX_OPS_DEVICE Walker(const Convolution& conv, const Plan& plan, const Arrays& arrays)
      : Block(conv, plan, arrays), plan(plan), width(conv.width) {
    lane = device::thread_index() & ((1 << plan.lane_bits) - 1);
    row = device::thread_index() >> plan.lane_bits, rows = kBlockThreads >> plan.lane_bits;
    first_channel = (channel_tile << plan.lane_bits) * V, channel = first_channel + lane * V;
  }

  JAX_OPS_DEVICE int block_channels() const {
    return least(V << plan.lane_bits, static_cast<int>(conv.channels) - first_channel);
  }

  // The block reads its weights in order and turns them in shared memory; the bias is one more tap.
  JAX_OPS_DEVICE void load_parameters(bool reversed = false) {
    float* staged = device::shared<float>();
    const int pitch = (V << plan.lane_bits) + V, count = block_channels();
    constexpr int kRounds = ceil_div((H + 1) * V * kWarp, kBlockThreads);
    float fetched[kRounds], offset = 0;
    const int me = device::thread_index();
    JAX_OPS_UNROLL
    for (int i = 0; i < kRounds; ++i)
      fetched[i] = weight(first_channel, least(me + i * kBlockThreads, count * width - 1));
    if (me < count) offset = load_bias<float>(arrays.epilogue, instance, first_channel + me);
    JAX_OPS_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      const auto [c, k] = plan.width.divide(me + i * kBlockThreads);
      if (c < count) staged[(reversed ? k : width - 1 - k) * pitch + c] = fetched[i];
    }
    if (me < count) staged[width * pitch + me] = offset;
    device::sync_block();
    const auto unstage = [&](int r, float* to) {
      constexpr int kPiece = least(V, kVectorOf<float>);
      JAX_OPS_UNROLL
      for (int first = 0; first < V; first += kPiece) {
        const auto pack = Pack<float, kPiece>::load_shared(staged + r * pitch + lane * V + first);
        JAX_OPS_UNROLL
        for (int v = 0; v < kPiece; ++v) to[first + v] = pack[v];
      }
    };
    JAX_OPS_UNROLL
    for (int r = 0; r <= H; ++r) unstage(least(r, width), weights[r]);
    unstage(width, bias);
  }

  JAX_OPS_DEVICE bool has(int index) const {
    return index < plan.items && channel < int(conv.channels);
  }

  JAX_OPS_DEVICE Item item(int index) const {
    const auto [rest, phase] = plan.phases.divide(index);
    const auto [batch_row, run] = plan.runs.divide(rest);
    const int position = plan.origin + phase + run * plan.run * plan.dilation.divisor();
    return {batch_row, position, least(plan.dilation.steps_below(plan.end - position), plan.run),
            run == 0};
  }

  // The steps [begin, end) of an item, as far as they lie in an array of rows of `length`, in
  // which step 0 is at `position`.
  JAX_OPS_DEVICE Path<T, V> path(const T* data, int length, const Item& item, int position,
                                 int begin, int end) const {
    const int first = position + begin * plan.dilation.divisor(), channels = conv.channels;
    const auto steps_to = [&](int limit) {
      return device::keep(least(begin + plan.dilation.steps_below(limit - first), end));
    };
    const int64_t offset = conv.channels_last
                               ? (int64_t{item.row} * length + position) * channels + channel
                               : (int64_t{item.row} * channels + channel) * length + position;
    return {device::keep(const_cast<T*>(data) + offset), plan.step_bytes, steps_to(0),
            steps_to(length)};
  }

  JAX_OPS_DEVICE int output_of(const Item& item) const { return item.position - plan.first_window; }

  JAX_OPS_DEVICE T* result(void* data, int length) const {
    return static_cast<T*>(data) +
           int64_t{instance} * int(conv.batch) * length * int(conv.channels);
  }

  // The H inputs before step 0, from x or the state.
  JAX_OPS_DEVICE void load_history(const Item& item, const Path<T, V>& x,
                                   Pack<T, V> (&history)[H]) const {
    x.load(-H, history);
    if (JAX_OPS_LIKELY(!arrays.state.data)) return;
    path(arrays.state.of<T>(instance), conv.pad, item, item.position + conv.pad, -H, 0)
        .template each<H>(
            -H, [&](int i, bool exists, const T* from) { history[i].load_if(exists, from); });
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

  // How many taps count at each step from `step` on, a byte each: none where `outputs` has no such
  // step. Returns whether any count is short of the width.
  JAX_OPS_DEVICE bool count_taps(const Item& item, const Path<T, V>& outputs, int step,
                                 Counts& counts) const {
    const uint8_t* taps = arrays.taps.of<uint8_t>(instance) +
                          int64_t{item.row} * int(conv.out_length) +
                          (output_of(item) + step * plan.dilation.divisor());
    const int from = outputs.begin - step, to = outputs.end - step;
    counts = {};
    JAX_OPS_UNROLL
    for (int u = 0; u < U; ++u, taps = device::advanced(taps, conv.dilation)) {
      const bool exists = from <= u && u < to;
      auto count = Pack<uint8_t, 1>::repeat(exists ? width : 0);
      count.load_if(arrays.taps.data && exists, taps);
      counts.set_bits(u, count.words[0]);
    }
    return !counts.all_equal(width);
  }

  // Calls visit(r, v, i, j) for each tap r that counts, of each output i = u * V + v, whose input
  // is window[j]. Taps past the width are skipped, not weighted by zero, which would spread a NaN.
  template <typename Visit>
  JAX_OPS_DEVICE void each_tap(bool masked, const Counts& counts, Visit visit) const {
    const auto run = [&]<bool kMasked>(std::bool_constant<kMasked>) {
      JAX_OPS_UNROLL
      for (int turn = 0; turn <= H; ++turn) {
        const int r = kOldestFirst ? H - turn : turn;
        if (r >= kMinWidth && r >= width) {
          if (kOldestFirst) continue;
          break;
        }
        JAX_OPS_UNROLL
        for (int i = 0; i < U * V; ++i) {
          if (!kMasked || r < counts[i / V]) visit(r, i % V, i, i + (H - r) * V);
        }
      }
    };
    JAX_OPS_LIKELY(!masked) ? run(std::false_type{}) : run(std::true_type{});
  }

  JAX_OPS_DEVICE void convolve(bool masked, const Counts& counts, float (&sums)[U * V]) const {
    JAX_OPS_UNROLL
    for (int i = 0; i < U * V; ++i) sums[i] = bias[i % V];
    each_tap(masked, counts,
             [&](int r, int v, int i, int j) { sums[i] += weights[r][v] * window[j]; });
  }

  // Adds U steps of cotangents to a window of input gradients, whose first U are then complete.
  // Those of the state are stored here.
  JAX_OPS_DEVICE void scatter(const Item& item, int step, bool masked, const Counts& counts,
                              const float (&cotangents)[U * V], float (&sums)[(H + U) * V]) const {
    JAX_OPS_UNROLL
    for (int i = H * V; i < (H + U) * V; ++i) sums[i] = arrays.x.data ? 0 : bias[i % V];
    each_tap(masked && arrays.taps.data, counts,
             [&](int r, int v, int i, int j) { sums[j] += cotangents[i] * weights[r][v]; });
    if (JAX_OPS_LIKELY(!arrays.dstate || !item.first_run || step >= H)) return;
    path(result(arrays.dstate, conv.pad), conv.pad, item, item.position + conv.pad, -H, 0)
        .template store<U>(step - H, sums);
  }
};

}  // namespace jax_ops::depthwise::register_window
