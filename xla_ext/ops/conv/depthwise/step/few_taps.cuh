#pragma once

#include "ops/conv/depthwise/step/plan.h"
#include "ops/conv/depthwise/step/row.cuh"
#include "ops/conv/epilogue.cuh"

namespace jax_ops::depthwise::step {

// N adjacent parameters on their way, before their type is looked at. N is whole vectors of any
// type.
template <int N>
struct Parameters {
  Pack<float, N / 2> halves[2] = {};

  JAX_OPS_DEVICE Parameters(const Operand& array, int instance, int64_t index, bool wanted) {
    const bool wide = array.type == Type::kF32;
    const float* from = static_cast<const float*>(array.data) +
                        ((instance * array.instance_stride + index) >> !wide);
    halves[0].load_if(wanted, from);
    halves[1].load_if(wanted && wide, from + N / 2);
  }

  JAX_OPS_DEVICE void unpack(Type type, float (&values)[N]) const {
    const auto as = [&]<typename T>(T) {
      constexpr int kPerWord = 4 / sizeof(T);
      JAX_OPS_UNROLL
      for (int i = 0; i < N; ++i) {
        const int word = i / kPerWord;
        values[i] = Pack<T, kPerWord>{halves[word / (N / 2)].words[word % (N / 2)]}[i % kPerWord];
      }
    };
    type == Type::kBF16 ? as(bf16{}) : type == Type::kF16 ? as(f16{}) : as(float{});
  }
};

// A step of decoding with K adjacent taps, all in whole vectors. A thread has kSpan channels of one
// batch row, and the warps of a block take the same channels of different rows.
// Only if it is kIndirect does it wait for a `Row` before it can read a state.
template <typename T, int K, bool kIndirect>
struct FewTapsKernel {
  static constexpr int kThreads = kBlockThreads, kMinBlocks = 4, kKept = K - 1, V = kSpan;
  using Piece = Pack<T, V>;

  Convolution conv;
  SmallDivider channel_tiles, row_tiles;
  States states;
  Arrays arrays;

  JAX_OPS_DEVICE void operator()() const {
    const auto [tiles_before, channel_tile] = channel_tiles.divide(device::block_index());
    const auto [instance, row_tile] = row_tiles.divide(tiles_before);
    const int lane = device::thread_index() % kWarp, warp = device::thread_index() / kWarp;
    const int channels = conv.channels, first = channel_tile * kWarp * V,
              channel = first + lane * V;
    const int64_t row = int64_t{row_tile} * (kThreads / kWarp) + warp;
    const bool live = row < conv.batch && channel < channels;
    const int start = conv.channels_last ? channel : channel * kKept,
              step = conv.channels_last ? channels : V;

    Piece pieces[K] = {};
    const Row own = kIndirect ? Row::at(states, instance, row, row < conv.batch)
                              : Row{row, row < conv.batch, true};
    const auto load_state = [&] {
      const T* from = arrays.state.of<T>(instance) + own.slot * (channels * kKept) + start;
      JAX_OPS_UNROLL
      for (int i = 0; i < kKept; ++i) pieces[i].load_if(live && own.has_history(), from + i * step);
    };
    if (!kIndirect) load_state();
    pieces[kKept].load_if(live, arrays.x.of<T>(instance) + row * channels + channel);
    const Parameters<V * K> fetched_weights(arrays.weight, instance, channel * K, live);
    const Operand& bias = arrays.epilogue.bias;
    const Parameters<V> fetched_bias(bias, instance, channel, live && bias.data);
    if (kIndirect) load_state();

    const int64_t rows_before = instance * conv.batch + row;
    T* next = static_cast<T*>(states.next_state) +
              (instance * states.slots + own.slot) * (channels * kKept);
    if (conv.channels_last) {
      JAX_OPS_UNROLL
      for (int i = 0; i < kKept; ++i)
        pieces[i + 1].store_if(live && own.has_slot, next + (start + i * step));
    } else {
      Piece turned[K] = {}, moved[kKept] = {};
      turned[kKept] = pieces[kKept];
      JAX_OPS_UNROLL
      for (int i = 0; i < V * kKept; ++i)
        turned[i % kKept].set_bits(i / kKept, pieces[i / V].bits(i % V));
      JAX_OPS_UNROLL
      for (int i = 0; i < V * kKept; ++i)
        moved[i / V].set_bits(i % V, turned[i % kKept + 1].bits(i / kKept));
      JAX_OPS_UNROLL
      for (int i = 0; i < kKept; ++i) pieces[i] = turned[i];
      store_in_order(moved, next + first * kKept, own.has_slot ? (channels - first) * kKept : 0);
    }

    float weights[V * K], sums[V];
    fetched_weights.unpack(arrays.weight.type, weights);
    fetched_bias.unpack(bias.type, sums);
    JAX_OPS_UNROLL
    for (int i = 0; i < V * K; ++i) {
      if (own.continues || i % K == kKept) sums[i / K] += weights[i] * pieces[i % K][i / K];
    }
    finish<V>(arrays.epilogue, sums, pack_at<T, V>(rows_before * channels + channel, live),
              arrays.y);
  }

  // The warp's run, as far as `count`, passes through shared memory so that stores fill their
  // sectors.
  static JAX_OPS_DEVICE void store_in_order(const Piece (&own)[kKept], T* to, int count) {
    constexpr int kVector = kVectorOf<T>, kVectors = V * kKept / kVector;
    const int lane = device::thread_index() % kWarp;
    T* staged = device::shared<T>() + (device::thread_index() - lane) * V * kKept;
    JAX_OPS_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      device::write_shared<kVectorBytes>(staged + (lane * kVectors + i) * kVector,
                                         own[i * kVector / V].words + i * 4 % Piece::kWords);
    }
    device::sync_block();
    JAX_OPS_UNROLL
    for (int i = 0, at = lane * kVector; i < kVectors; ++i, at += kWarp * kVector)
      Pack<T, kVector>::load_shared(staged + at).store_if(at < count, to + at);
  }
};

}  // namespace jax_ops::depthwise::step
