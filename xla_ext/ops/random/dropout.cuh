#pragma once

#include <cmath>

#include "ops/random/philox.cuh"
#include "ops/random/share.cuh"

namespace jax_ops::random {

// Also the backward pass, with the cotangent as x. A thread starts all of its loads and then
// draws while they are in flight.
template <typename In, typename Out>
struct Dropout {
  static constexpr int kThreads = random::kThreads;
  static constexpr int kMinBlocks = sizeof(Out) == 8 ? 2 : sizeof(In) + sizeof(Out) > 4 ? 3 : 4;
  static constexpr int N = kDropoutChunkElements, kChunks = dropout_chunks(sizeof(In));
  using V = Value<In>;

  Plan plan;
  DropoutArrays arrays;
  Draws draws;

  // A chunk of doubles spans so many sectors that its own thread cannot move it at full speed. The
  // lanes of a warp then take adjacent vectors of its chunks, and fetch the draws for those.
  static constexpr bool kInterleaves = sizeof(In) == 8;
  static constexpr int kPair = 2;

  // Where a lane's vector `i` lies, from the start of its own chunk.
  static JAX_OPS_DEVICE int interleaved(int i) {
    return (i * kWarp - device::thread_index() % kWarp * (N / kPair - 1)) * kPair;
  }

  static JAX_OPS_DEVICE Pack<uint16_t, N> interleave(const Pack<uint16_t, N>& own) {
    const int lane = device::thread_index() % kWarp;
    Pack<uint16_t, N> theirs{};
    JAX_OPS_UNROLL
    for (int i = 0; i < own.kWords * own.kWords; ++i) {
      const int vector = i / own.kWords, word = i % own.kWords;
      const uint32_t pair =
          device::from_lane(own.words[word], (vector * kWarp + lane) / own.kWords);
      if (lane % own.kWords == word) theirs.words[vector] = pair;
    }
    return theirs;
  }

  // kFull is for a thread whose chunks are all whole and aligned, and needs none of the tests.
  template <bool kFull>
  JAX_OPS_DEVICE void run(const Share<N>& share) const {
    const int step = kFull ? N * kThreads : share.step;
    const auto count = [&](int c) {
      return kFull             ? N
             : c < plan.chunks ? pack_count<N>(plan.elements - share.first - c * step)
                               : 0;
    };
    const auto load = [&]<typename T>(const T* from, int c) {
      if constexpr (kFull && kInterleaves) {
        Pack<T, N> chunk;
        JAX_OPS_UNROLL
        for (int i = 0; i < N / kPair; ++i)
          device::read<kVectorBytes>(from + c * step + interleaved(i), chunk.words + 4 * i);
        return chunk;
      }
      return kFull ? Pack<T, N>::load(from + c * step) : load_chunk<N>(from + c * step, count(c));
    };
    const auto store = [&]<typename T>(T* to, int c, const Pack<T, N>& chunk) {
      to += share.instance * plan.elements + share.first + c * step;
      if constexpr (kFull && sizeof(T) == 8) {
        JAX_OPS_UNROLL
        for (int i = 0; i < N / kPair; ++i)
          device::write<kVectorBytes>(to + interleaved(i), chunk.words + 4 * i);
      } else {
        kFull ? chunk.store(to) : store_chunk(to, count(c), chunk);
      }
    };

    Pack<In, N> inputs[kChunks];
    Pack<Out, N> residuals[kChunks] = {};
    JAX_OPS_UNROLL
    for (int c = 0; c < kChunks; ++c) {
      inputs[c] = load(
          static_cast<const In*>(arrays.x) + share.instance * arrays.x_stride + share.first, c);
    }
    JAX_OPS_UNROLL
    for (int c = 0; c < kChunks && arrays.residual; ++c) {
      residuals[c] = load(static_cast<const Out*>(arrays.residual) +
                              share.instance * arrays.residual_stride + share.first,
                          c);
    }

    const Philox<uint16_t, kDropoutTag> stream(draws, share.instance);
    V rate =
        arrays.rate
            ? load_value(static_cast<const V*>(arrays.rate) + share.instance * arrays.rate_stride)
            : static_cast<V>(arrays.constant_rate);
    // A rate of NaN keeps every element, and scales it by NaN.
    const V unit = rate == rate ? 1 : rate;
    rate = rate > 0 ? least<V>(rate, 1) : 0;
    const V scale = unit / (1 - rate);
    const uint32_t threshold = static_cast<uint32_t>(rintf(static_cast<float>(rate) * 65536.f));

    Pack<uint16_t, N> drawn[kChunks] = {};
    if (JAX_OPS_LIKELY(kFull && stream.is_straight())) {
      JAX_OPS_UNROLL
      for (int c = 0; c < kChunks; ++c) drawn[c] = stream.draw_straight(share.first, c * kThreads);
    } else {
      JAX_OPS_UNROLL
      for (int c = 0; c < kChunks; ++c) {
        if (count(c)) drawn[c] = stream.draw(share.first + c * step, count(c));
      }
    }

    JAX_OPS_UNROLL
    for (int c = 0; c < kChunks; ++c) {
      const auto bits = kFull && kInterleaves ? interleave(drawn[c]) : drawn[c];
      V values[N];
      JAX_OPS_UNROLL
      for (int i = 0; i < N; ++i) values[i] = bits.bits(i) >= threshold ? inputs[c][i] * scale : 0;
      if (arrays.residual) {
        JAX_OPS_UNROLL
        for (int i = 0; i < N; ++i) values[i] += residuals[c][i];
      }
      store(static_cast<Out*>(arrays.y), c, Pack<Out, N>::of(values));
      if (JAX_OPS_LIKELY(!arrays.mask)) continue;
      Pack<uint8_t, N> kept{};
      JAX_OPS_UNROLL
      for (int i = 0; i < N; ++i) kept.set_bits(i, drawn[c].bits(i) >= threshold);
      store(arrays.mask, c, kept);
    }
  }

  JAX_OPS_DEVICE void operator()() const {
    const Share<N> share(plan);
    if (share.instance >= plan.instances) return;
    const bool aligned = uint32_t(share.instance * plan.elements) % N == 0;
    bool full = aligned && share.is_full(plan, kChunks);
    // Where the block is one team, all of its threads are here.
    if (kInterleaves && share.step == N * kThreads) full = !device::any_lane(!full);
    JAX_OPS_LIKELY(full) ? run<true>(share) : run<false>(share);
  }
};

}  // namespace jax_ops::random
