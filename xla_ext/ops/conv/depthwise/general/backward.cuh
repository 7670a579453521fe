#pragma once

#include "ops/conv/depthwise/general/thread.cuh"
#include "ops/reduce/team.cuh"

namespace jax_ops::depthwise::general {

// A thread owns inputs. The block stages the cotangents of every window that holds one of them,
// already taken back through the activation; each (input, tap) pair then adds to dx and dweight.
// Where the windows reach too far for shared memory, the taps are staged a few at a time.
//
// From tile to tile a block keeps its parameter gradients in its own part of the workspace, so any
// width and multiplier fit.
template <typename T, bool kFused>
struct BackwardKernel {
  static constexpr int kThreads = kBlockThreads, kMinBlocks = sizeof(T) == 8 || kFused ? 1 : 2;
  static constexpr int N = kPositions, kBatch = N + 2;
  using Acc = Accumulator<T>;
  using Thread = GeneralThread<T, kFused>;

  Convolution conv;
  Plan plan;
  ArraysOf<kFused> arrays;

  struct Tile {
    int64_t row, start, out_channel;
    bool first;  // of the block
  };

  // Negative zero marks a place with no output, which must not meet a NaN in x.
  static JAX_OPS_DEVICE Acc absent() { return -Acc(0); }
  static JAX_OPS_DEVICE bool is_absent(Acc value) {
    return device::as_bits(value) == device::as_bits(absent());
  }

  JAX_OPS_DEVICE Acc* totals() const { return device::shared<Acc>(); }

  JAX_OPS_DEVICE Acc& staged(const Thread& me, int index) const {
    const int place = conv.channels_last ? (index << plan.channel_bits) + me.local_channel
                                         : me.local_channel * (plan.staged_length | 1) + index;
    return device::shared<Acc>()[(kSummedTaps + 1) * kThreads + place];
  }

  JAX_OPS_DEVICE void stage(const Thread& me, const Tile& tile, int64_t first_output) const {
    auto dy = line_of(arrays.dy.template of<T>(me.instance), conv, tile.row, tile.out_channel,
                      conv.out_channels, conv.out_length);
    bool recomputes = !arrays.epilogue.is_bare();
    if constexpr (kFused) {
      dy = me.template line_in<const T>(arrays.part_of(tile.out_channel), tile.row,
                                        tile.out_channel);
      recomputes |= arrays.gate.data != nullptr;
    }
    JAX_OPS_ROLLED
    for (int index = me.local_position; index < plan.staged_length; index += kBatch * me.spacing) {
      const int64_t output = first_output + index;
      Pack<T, 1> loaded[kBatch];
      const int64_t end =
          least(conv.out_length, most<int64_t>(first_output + plan.staged_length, 0));
      me.gather(dy, output, me.spacing, end, loaded);
      Acc values[kBatch];
      JAX_OPS_UNROLL
      for (int i = 0; i < kBatch; ++i) values[i] = loaded[i][0];
      // Tiles overlap, and then write the same values.
      const auto write = [&](const Signal& to, const Acc(&own)[kBatch]) {
        if (to.data) me.scatter(me.line_in(to, tile.row, tile.out_channel), output, end, own);
      };
      if constexpr (kFused) write(arrays.dresidual, values);
      if (recomputes) {
        Acc sums[kBatch];
        me.convolve(tile.row, me.channel, tile.out_channel, output, sums);
        if constexpr (kFused) {
          Acc dgate[kBatch];
          const auto gate = me.template gather<kBatch>(arrays.gate, tile.row, tile.out_channel,
                                                       output, me.spacing);
          if (arrays.gate.data)
            pull_back_gate<kBatch>(arrays.epilogue, sums, gate, values, dgate),
                write(arrays.dgate, dgate);
        }
        pull_back<kBatch>(arrays.epilogue, sums, values);
      }
      JAX_OPS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (index + i * me.spacing >= plan.staged_length) break;
        const bool exists = uint64_t(output + i * me.spacing) < uint64_t(conv.out_length);
        staged(me, index + i * me.spacing) = exists ? values[i] + Acc(0) : absent();
      }
    }
  }

  // The cotangents that a tap brings to the thread's inputs. `distance` is from the first staged
  // window's place for that tap to the first input.
  JAX_OPS_DEVICE void fetch(const Thread& me, int distance, Acc (&values)[N]) const {
    if (conv.stride == 1) {
      const Acc* from = &staged(me, distance);
      const int step = conv.channels_last ? kThreads : me.spacing;
      JAX_OPS_UNROLL
      for (int i = 0; i < N; ++i) values[i] = from[i * step];
      return;
    }
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i, distance += me.spacing) {
      const auto [index, rest] = plan.small_stride.divide(most(distance, 0));
      values[i] = distance >= 0 && rest == 0 ? staged(me, index) : absent();
    }
  }

  // Adds `value` over the warp's positions, and leaves it in `slot` for `flush`.
  JAX_OPS_DEVICE void deposit(const Thread& me, int slot, Acc value) const {
    const int low = conv.channels_last ? 1 << plan.channel_bits : 1;
    value = reduce::sum_lanes(value, low, low << plan.position_bits);
    totals()[slot * kThreads + (me.local_position << plan.channel_bits) + me.local_channel] = value;
  }

  // Adds the deposits for taps [tap, tap + count), and the bias's with tap 0, to the block's part.
  JAX_OPS_DEVICE void flush(const Thread& me, const Tile& tile, int tap, int count) const {
    const int channels = 1 << plan.channel_bits;
    const int in_warp = conv.channels_last ? most(kWarp >> plan.channel_bits, 1) : kWarp;
    device::sync_block();
    JAX_OPS_ROLLED
    for (int slot = me.local_position; slot < count + (tap == 0); slot += me.spacing) {
      const bool is_bias = slot == count;
      const reduce::Sums& sums = arrays.sums.of[is_bias];
      if (!sums.data || me.channel >= conv.channels) continue;
      const Acc* from = totals() + (is_bias ? kSummedTaps : slot) * kThreads + me.local_channel;
      const int64_t channel = me.instance * conv.out_channels + tile.out_channel;
      Acc* to = static_cast<Acc*>(sums.data) + me.part * sums.count +
                (is_bias ? channel : channel * conv.width + tap + slot);
      Acc total = tile.first ? 0 : *to;
      for (int position = 0; position < me.spacing; position += in_warp)
        total += from[position * channels];
      *to = total;
    }
    device::sync_block();
  }

  JAX_OPS_DEVICE void add_taps(const Thread& me, const Tile& tile, int first_tap, int end_tap,
                               const Pack<T, 1> (&inputs)[N], Acc (&dx)[N]) const {
    const bool live = me.channel < conv.channels,
               sums = arrays.sums.of[0].data || arrays.sums.of[1].data;
    const int64_t reached = tile.start - (end_tap - 1) * conv.dilation + conv.pad;
    const int64_t first_output = conv.stride == 1 ? reached : plan.stride.steps_below(reached);
    const int skipped = least<int64_t>(first_output * conv.stride - reached, 1 << 30);
    if (live) stage(me, tile, first_output);
    device::sync_block();

    JAX_OPS_ROLLED
    for (int tap = first_tap; tap < end_tap; ++tap) {
      Acc for_weight = 0, for_bias = 0;
      if (live) {
        const Acc weight = me.weight(tile.out_channel, tap);
        const int distance = me.local_position + (end_tap - 1 - tap) * int(conv.dilation) - skipped;
        Acc values[N];
        fetch(me, distance, values);
        if (tap == 0) {
          JAX_OPS_UNROLL
          for (int i = 0; i < N; ++i) for_bias += values[i];
        }
        if (!JAX_OPS_LIKELY(!arrays.taps.data)) {
          JAX_OPS_UNROLL
          for (int i = 0; i < N; ++i) {
            if (!me.counts(tile.row, first_output + distance + i * me.spacing, tap))
              values[i] = absent();
          }
        }
        JAX_OPS_UNROLL
        for (int i = 0; i < N; ++i) {
          if (is_absent(values[i])) continue;
          dx[i] += weight * values[i];
          for_weight += inputs[i][0] * values[i];
        }
      }
      if (!sums) continue;
      const int slot = (tap - first_tap) % kSummedTaps;
      deposit(me, slot, for_weight);
      if (tap == 0) deposit(me, kSummedTaps, for_bias);
      if (slot == kSummedTaps - 1 || tap == end_tap - 1) flush(me, tile, tap - slot, slot + 1);
    }
    if (!sums) device::sync_block();
  }

  JAX_OPS_DEVICE void operator()() const {
    const Thread me(conv, plan, arrays);
    PrologueOf<T, kFused> prologue(conv, arrays, me.instance, me.channel);
    const int64_t multiplier = plan.multiplier.divisor();
    JAX_OPS_ROLLED
    for (int64_t item = me.part; item < plan.items; item += plan.parts) {
      const auto [row, index] = plan.position_tiles.divide(item);
      const int64_t start = plan.start_of(index), position = start + me.local_position;
      const bool live = me.channel < conv.channels;
      Pack<T, 1> inputs[N] = {};
      if (live && arrays.sums.of[0].data)
        me.gather_inputs(row, me.channel, position, me.spacing, inputs);
      Acc dx[N];
      const Acc offset = live && !arrays.x.data ? me.bias(me.channel) : 0;
      JAX_OPS_UNROLL
      for (int i = 0; i < N; ++i) dx[i] = offset;
      JAX_OPS_ROLLED
      for (int64_t copy = 0; copy < multiplier; ++copy) {
        const Tile tile{row, start, me.channel * multiplier + copy, item == me.part};
        JAX_OPS_ROLLED
        for (int tap = 0; tap < conv.width; tap += plan.staged_taps) {
          add_taps(me, tile, tap, least<int64_t>(tap + plan.staged_taps, conv.width), inputs, dx);
        }
      }
      const auto result = [&](void* data, int64_t length) {
        return line_of(static_cast<T*>(data), conv, me.instance * conv.batch + row, me.channel,
                       conv.channels, length);
      };
      if (!live) continue;
      if (arrays.dstate)
        me.scatter(result(arrays.dstate, conv.pad), position + conv.pad, conv.pad, dx);
      if constexpr (kFused) {
        const auto own = [&](const Signal& signal) {
          return me.template gather<N>(signal, row, me.channel, position, me.spacing);
        };
        const auto residual = own(arrays.residual);
        prologue.template pull_back<N>(
            own(arrays.input), own(arrays.input_gate), dx, [&](const Acc(&dgate)[N]) {
              me.scatter(arrays.dinput_gate, row, me.channel, position, dgate);
            });
        JAX_OPS_UNROLL
        for (int i = 0; i < N; ++i) dx[i] += residual[i];
        me.scatter(arrays.dinput, row, me.channel, position, dx);
      } else if (arrays.dx) {
        me.scatter(result(arrays.dx, conv.length), position, conv.length, dx);
      }
    }
    if constexpr (kFused)
      prologue.store_totals(me.part, me.local_position, me.spacing,
                            conv.channels_last ? 1 << plan.channel_bits : 1);
  }
};

}  // namespace jax_ops::depthwise::general
