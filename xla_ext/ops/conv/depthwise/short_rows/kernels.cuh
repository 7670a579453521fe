// Channels first, with rows so short that a thread takes whole ones. Adjacent channels are adjacent
// in memory, so a block moves them through shared memory as one span, and a thread keeps its
// channel from one batch row to the next.
#pragma once

#include "device/span.cuh"
#include "ops/conv/depthwise/common/block.cuh"
#include "ops/conv/depthwise/short_rows/plan.h"

namespace jax_ops::depthwise::short_rows {

// A thread's row in shared memory, which it goes through in steps of U positions.
template <typename T>
struct ShortRow {
  static constexpr int U = kShortReach;

  T* data;
  int length;

  // Zeros past the end.
  JAX_OPS_DEVICE void read(int position, float* values) const {
    if (length % U == 0) {
      const auto pack = position < length ? Pack<T, U>::load_shared(data + position) : Pack<T, U>{};
      JAX_OPS_UNROLL
      for (int u = 0; u < U; ++u) values[u] = pack[u];
    } else {
      JAX_OPS_UNROLL
      for (int u = 0; u < U; ++u)
        values[u] = position + u < length ? Pack<T, 1>::load_shared(data + position + u)[0] : 0;
    }
  }

  JAX_OPS_DEVICE void write(int position, const float* values) const {
    if (length % U == 0) {
      if (position < length) Pack<T, U>::of(values).store_shared(data + position);
    } else {
      JAX_OPS_UNROLL
      for (int u = 0; u < U; ++u) {
        if (position + u < length) Pack<T, 1>::of(values + u).store_shared(data + position + u);
      }
    }
  }

  // Moves a window on, so that `position` is at its element U.
  JAX_OPS_DEVICE void slide(int position, float (&window)[3 * U]) const {
    JAX_OPS_UNROLL
    for (int i = 0; i < 2 * U; ++i) window[i] = window[i + U];
    read(position + U, window + 2 * U);
  }
};

template <typename T>
class ShortBlock : public Block {
 public:
  static constexpr int U = kShortReach, kPlaces = 2 * U + 1;

  // One of the block's arrays, within its instance, and the first of its buffers.
  struct Signal {
    T* data;
    int length;
    T* buffers;
  };

  const Plan& plan;
  int first_channel, channels, member, lane;
  float weights[kPlaces], bias;

  JAX_OPS_DEVICE ShortBlock(const Convolution& conv, const Plan& plan, const Arrays& arrays)
      : Block(conv, plan, arrays),
        plan(plan),
        first_channel(channel_tile * plan.channels.divisor()) {
    const auto [row, column] = plan.channels.divide(device::thread_index());
    member = row, lane = column;
    channels = least(plan.channels.divisor(), int(conv.channels) - first_channel);
    const int channel = first_channel + least(lane, channels - 1);
    JAX_OPS_UNROLL
    for (int place = 0; place < kPlaces; ++place)
      weights[place] = plan.places.in_use(place) ? weight(channel, tap_at(place)) : 0;
    bias = load_bias<float>(arrays.epilogue, instance, channel);
  }

  JAX_OPS_DEVICE int tap_at(int place) const { return place - U + int(conv.pad); }

  JAX_OPS_DEVICE Signal operand(const Operand& array, int length, int slot) const {
    return {const_cast<T*>(array.of<T>(instance)), length,
            device::shared<T>() + (slot << plan.span_bits) * plan.room};
  }

  JAX_OPS_DEVICE Signal result(void* data, int length, int slot) const {
    return operand({data, conv.batch * conv.channels * length}, length, slot);
  }

  // The block's tiles begin at batch rows first_row(), first_row() + row_step(), ...
  JAX_OPS_DEVICE int first_row() const { return part * plan.rows << plan.span_bits; }
  JAX_OPS_DEVICE int row_step() const { return plan.parts * plan.rows << plan.span_bits; }

  JAX_OPS_DEVICE void load(const Signal& signal, int row) const {
    with_span(signal, row, [&](T* buffer, T* first, int count, Team team) {
      load_span(buffer, first, count, signal.data + conv.batch * conv.channels * signal.length,
                team);
    });
  }

  JAX_OPS_DEVICE void store(const Signal& signal, int row) const {
    with_span(signal, row, [&](T* buffer, T* first, int count, Team team) {
      store_span(buffer, first, count, team);
    });
  }

  // Calls visit(locate) for each of the thread's rows in a tile. `locate` finds it in a Signal.
  template <typename Visit>
  JAX_OPS_DEVICE void each_row(int row, Visit visit) const {
    if (lane >= channels || member >= plan.rows) return;
    JAX_OPS_ROLLED
    for (int span = 0; span < 1 << plan.span_bits && row + member < conv.batch;
         ++span, row += plan.rows) {
      visit([&](const Signal& signal) {
        T* staged = staged_at(signal.buffers + span * plan.room, start(signal, row));
        return ShortRow<T>{staged + device::thread_index() * signal.length, signal.length};
      });
    }
  }

  // Calls visit(place, u) for each place in use.
  template <typename Visit>
  JAX_OPS_DEVICE void each_tap(Visit visit) const {
    JAX_OPS_UNROLL
    for (int place = 0; place < kPlaces; ++place) {
      if (plan.places.ends_before(place)) break;
      if (!plan.places.in_use(place)) continue;
      JAX_OPS_UNROLL
      for (int u = 0; u < U; ++u) visit(place, u);
    }
  }

 private:
  JAX_OPS_DEVICE T* start(const Signal& signal, int row) const {
    return signal.data + (int64_t{row} * int(conv.channels) + first_channel) * signal.length;
  }

  // Each span has a team of its own, so that fewer threads work out where it lies.
  template <typename Use>
  JAX_OPS_DEVICE void with_span(const Signal& signal, int row, Use use) const {
    const int size = kBlockThreads >> plan.span_bits;
    const int span = (device::thread_index() << plan.span_bits) / kBlockThreads;
    row += span * plan.rows;
    if (row >= conv.batch) return;
    const int count = least(plan.rows, int(conv.batch) - row) * channels * signal.length;
    use(signal.buffers + span * plan.room, start(signal, row), count,
        Team{device::thread_index() & (size - 1), size});
  }
};

template <typename T, int>
struct FpropKernel {
  static constexpr int kThreads = kBlockThreads, kMinBlocks = 8, U = kShortReach;

  Convolution conv;
  Plan plan;
  Arrays arrays;

  JAX_OPS_DEVICE void operator()() const {
    const ShortBlock<T> me(conv, plan, arrays);
    const auto x = me.operand(arrays.x, conv.length, 0),
               y = me.result(arrays.y, conv.out_length, 1);
    me.load(x, me.first_row());
    JAX_OPS_ROLLED
    for (int row = me.first_row(); row < conv.batch; row += me.row_step()) {
      await_spans();
      me.each_row(row, [&](auto locate) {
        const ShortRow<T> inputs = locate(x), outputs = locate(y);
        float window[3 * U] = {};
        inputs.slide(-U, window);
        JAX_OPS_ROLLED
        for (int position = 0; position < y.length; position += U) {
          inputs.slide(position, window);
          float sums[U];
          JAX_OPS_UNROLL
          for (float& sum : sums) sum = me.bias;
          me.each_tap([&](int place, int u) { sums[u] += me.weights[place] * window[u + place]; });
          const auto store = [&](void*, const float* values) { outputs.write(position, values); };
          finish<U>(arrays.epilogue, sums, store, arrays.y);
        }
      });
      device::sync_block();
      me.load(x, row + me.row_step());
      me.store(y, row);
    }
  }
};

// For a bare epilogue.
template <typename T, int>
struct BackwardKernel {
  static constexpr int kThreads = kBlockThreads, kMinBlocks = 6, U = kShortReach;
  static constexpr int kPlaces = ShortBlock<T>::kPlaces;

  Convolution conv;
  Plan plan;
  Arrays arrays;

  // totals[kPlaces] is the bias's.
  JAX_OPS_DEVICE void store_totals(const ShortBlock<T>& me, float (&totals)[kPlaces + 1]) const {
    device::sync_block();
    reduce::sum_rows(totals, me.member, plan.rows, plan.channels.divisor());
    if (me.member != 0 || me.lane >= me.channels) return;
    const int channel = me.first_channel + me.lane;
    JAX_OPS_UNROLL
    for (int place = 0; place < kPlaces; ++place) {
      if (plan.places.in_use(place))
        me.store_gradient(false, channel, me.tap_at(place), totals[place]);
    }
    me.store_gradient(true, channel, 0, totals[kPlaces]);
  }

  JAX_OPS_DEVICE void operator()() const {
    const ShortBlock<T> me(conv, plan, arrays);
    // An array that is not needed has rows of no length.
    const auto x = me.operand(arrays.x, arrays.sums.of[0].data ? conv.length : 0, 0),
               dy = me.operand(arrays.dy, conv.out_length, 1),
               dx = me.result(arrays.dx, arrays.dx ? conv.length : 0, 2);
    const auto load = [&](int row) {
      if (x.length) me.load(x, row);
      me.load(dy, row);
    };
    const int end = most(conv.length, conv.out_length);
    const float offset = arrays.x.data ? 0 : me.bias;
    float totals[kPlaces + 1] = {};
    load(me.first_row());
    JAX_OPS_ROLLED
    for (int row = me.first_row(); row < conv.batch; row += me.row_step()) {
      await_spans();
      me.each_row(row, [&](auto locate) {
        const ShortRow<T> x_row = locate(x), dy_row = locate(dy), dx_row = locate(dx);
        float inputs[3 * U] = {}, cotangents[3 * U] = {};
        x_row.slide(-U, inputs);
        dy_row.slide(-U, cotangents);
        JAX_OPS_ROLLED
        for (int position = 0; position < end; position += U) {
          x_row.slide(position, inputs);
          dy_row.slide(position, cotangents);
          float sums[U];
          JAX_OPS_UNROLL
          for (int u = 0; u < U; ++u) sums[u] = offset, totals[kPlaces] += cotangents[U + u];
          me.each_tap([&](int place, int u) {
            sums[u] += me.weights[place] * cotangents[u + 2 * U - place];
            if (position + u < dy.length) totals[place] += cotangents[U + u] * inputs[u + place];
          });
          dx_row.write(position, sums);
        }
      });
      device::sync_block();
      load(row + me.row_step());
      me.store(dx, row);
    }
    store_totals(me, totals);
  }
};

}  // namespace jax_ops::depthwise::short_rows
