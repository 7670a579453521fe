// What a warp of the banded kernels does with one channel of a tile.
//
// A band has zeros where there is no tap, and they would spread a NaN or an infinity. So wherever
// one turns up, the warp does that channel of that tile again, tap by tap.
#pragma once

#include "ops/conv/depthwise/sm90_banded/tile.cuh"

namespace jax_ops::depthwise::sm90_banded {

template <typename T, int kSteps, bool kBackward>
struct BandedChannel {
  static constexpr BandLayout kLayout{kSteps, kBackward};
  static constexpr int kWords = kLayout.words(), kTable = kLayout.table(),
                       kBands = kLayout.bands_offset();
  // A run's windows as matrices, each a vector from every run.
  static constexpr int kMatrices = 2 * kSteps + 2;
  using Matrices = uint32_t[(kMatrices + 3) / 4][4];

  // Row u, column m sums the products of place u of the windows with place m of each vector of x.
  struct Totals {
    float weights[kSteps][4] = {}, bias[4] = {};
  };

  const Convolution& conv;
  const TilePlan& plan;
  const Arrays& arrays;
  Block block;
  int line, lane;

  JAX_OPS_DEVICE int channel() const {
    return block.channel_tile * kBandChannels + channel_of_line(line);
  }
  JAX_OPS_DEVICE bool exists() const { return channel() < int(conv.channels); }

  // A channel that does not exist has the last one's, so that no branch holds up the loads.
  JAX_OPS_DEVICE float weight(int tap) const {
    return block.weight(least(channel(), int(conv.channels) - 1), tap);
  }

  // A backward pass adds one only if it has no x, and so is a transposed convolution.
  JAX_OPS_DEVICE float bias() const {
    return exists() && !(kBackward && arrays.x.data)
               ? load_bias<float>(arrays.epilogue, block.instance, channel())
               : 0;
  }

  // Word i has the weights at places i and i + 1 of a window.
  JAX_OPS_DEVICE uint32_t* band(int term) const {
    return reinterpret_cast<uint32_t*>(device::shared<char>() + kBands + term * kTable) +
           line * kWords + kBandChunk;
  }

  JAX_OPS_DEVICE float* slow_sums() const {
    return reinterpret_cast<float*>(device::shared<char>() + kBands - kTable) + line * kWords;
  }

  JAX_OPS_DEVICE void prepare() const {
    constexpr int kRounds = (kWords + kWarp - 1) / kWarp;
    float pairs[kRounds][2];
    JAX_OPS_UNROLL
    for (int i = 0; i < 2 * kRounds; ++i) {
      const int place = i / 2 * kWarp + lane + i % 2 - kBandChunk - plan.first_place,
                distance = kBackward ? -place : place;
      const auto [tap, rest] = plan.dilation.divide(most(distance, 0));
      const float value = weight(least(tap, int(conv.width) - 1));
      pairs[i / 2][i % 2] = (distance >= 0) & (rest == 0) & (tap < int(conv.width)) ? value : 0;
    }
    JAX_OPS_UNROLL
    for (int i = 0, word = lane; i < kRounds; ++i, word += kWarp) {
      if (word >= kWords) break;
      if constexpr (kBackward) slow_sums()[word] = 0;
      JAX_OPS_ROLLED
      for (int term = 0; term < plan.terms; ++term) {
        const auto rounded = Pack<T, 2>::of(pairs[i]);
        band(term)[word - kBandChunk] = rounded.words[0];
        pairs[i][0] -= rounded[0], pairs[i][1] -= rounded[1];
      }
    }
  }

  // The lane's row of four matrices, from vector `first` of each run on.
  JAX_OPS_DEVICE int row_offset(int first = 0) const {
    return BandLayout::place(4 * (lane % 8) + lane / 8 + first);
  }

  template <bool kTransposed>
  JAX_OPS_DEVICE void read(const char* windows, Matrices& matrices) const {
    JAX_OPS_UNROLL
    for (int i = 0; i < (kMatrices + 3) / 4; ++i)
      device::ldmatrix<kTransposed>(windows + row_offset() + BandLayout::place(4 * i), matrices[i]);
  }

  static JAX_OPS_DEVICE float element(const char* line, int position) {
    return Pack<T, 1>::load_shared(
        reinterpret_cast<const T*>(line + BandLayout::place(position / 8)) + position % 8)[0];
  }

  static JAX_OPS_DEVICE bool any_is_wild(float total) {
    return device::any_lane(total - total != 0);
  }

  // `to` may be `windows`.
  JAX_OPS_DEVICE void convolve(const char* windows, char* to, float bias) const {
    Matrices matrices;
    read<false>(windows, matrices);
    const auto matrix = [&](int i) { return matrices[i / 4][i % 4]; };
    float sums[8] = {bias, bias, bias, bias, bias, bias, bias, bias};
    JAX_OPS_ROLLED
    for (int term = 0; term < plan.terms; ++term) {
      const uint32_t* words = band(term) + lane % 4 * 2 - lane / 4;
      JAX_OPS_UNROLL
      for (int step = 0; step < kSteps; ++step, words += kBandChunk) {
        const uint32_t rows[] = {words[0], words[-8], words[8], words[0]};
        JAX_OPS_UNROLL
        for (int chunk = 0; chunk < 2; ++chunk)
          device::mma_m16n8k16<T>(sums + 4 * chunk, rows, matrix(2 * (chunk + step)),
                                  matrix(2 * (chunk + step) + 1));
      }
    }
    float total = 0;
    JAX_OPS_UNROLL
    for (const float sum : sums) total += sum;
    if (!JAX_OPS_LIKELY(!any_is_wild(total))) {
      JAX_OPS_UNROLL
      for (float& sum : sums) sum = bias;
      JAX_OPS_ROLLED
      for (int tap = 0; tap < int(conv.width); ++tap) {
        const int first =
            plan.first_place + tap * plan.tap_step + lane % 4 * 4 * kBandChunk + lane / 4;
        const float factor = weight(tap);
        JAX_OPS_UNROLL
        for (int i = 0; i < 8; ++i)
          sums[i] += factor * element(windows, first + i % 2 * 2 * kBandChunk + i / 2 * 8);
      }
    }
    const auto store = [&](void* line, const float* values) {
      device::sync_warp();
      device::stmatrix_rounded<T, true>(static_cast<char*>(line) + row_offset(), values);
    };
    kBackward ? store(to, sums) : finish<8>(arrays.epilogue, sums, store, to, nullptr);
  }

  // `first` is the position in dy at which the windows begin. Only where they reach past dy's ends
  // can x meet a zero that counts.
  JAX_OPS_DEVICE void correlate(const char* windows, const char* x, int first,
                                Totals& totals) const {
    uint32_t inputs[4];
    if (arrays.sums.of[1].data) {
      device::ldmatrix<false>(windows + row_offset(plan.lead / 8), inputs);
      device::add_rows<T>(totals.bias, inputs);
    }
    if (!arrays.sums.of[0].data) return;
    device::ldmatrix<true>(x + row_offset(), inputs);
    if (first < 0 || first + kBandPositions + (kSteps - 1) * kBandChunk > plan.source_length) {
      float sums[4] = {};
      device::add_rows<T>(sums, inputs);
      if (!JAX_OPS_LIKELY(!any_is_wild(sums[0] + sums[2])))
        return correlate_slowly(windows, x, first);
    }
    Matrices matrices;
    read<true>(windows, matrices);
    const auto matrix = [&](int i) { return i < kMatrices ? matrices[i / 4][i % 4] : 0; };
    JAX_OPS_UNROLL
    for (int i = 0; i < 2 * kSteps; ++i) {
      const int vector = i / kSteps, step = i % kSteps, at = 2 * step + vector;
      const uint32_t rows[] = {matrix(at), matrix(at + 1), matrix(at + 2), matrix(at + 3)};
      device::mma_m16n8k16<T>(totals.weights[step], rows, inputs[vector], inputs[vector + 2]);
    }
  }

  JAX_OPS_DEVICE void correlate_slowly(const char* windows, const char* x, int first) const {
    JAX_OPS_ROLLED
    for (int tap = lane; tap < int(conv.width); tap += kWarp) {
      const int place = plan.first_place + tap * plan.tap_step;
      float total = 0;
      JAX_OPS_ROLLED
      for (int i = most(-first - place, 0);
           i < least(kBandPositions, plan.source_length - first - place); ++i)
        total += element(x, i) * element(windows, place + i);
      slow_sums()[tap] += total;
    }
  }

  // A tap's sum lies along a diagonal. `staged` has room for the totals' rows.
  JAX_OPS_DEVICE void store_totals(const Totals& totals, float* staged) const {
    if (!exists()) return;
    const float bias = reduce::sum_lanes(totals.bias[0] + totals.bias[2], 4);
    if (lane == 0) block.store_gradient(true, channel(), 0, bias);
    if (!arrays.sums.of[0].data) return;
    constexpr int kRows = kSteps * kBandChunk;
    device::sync_warp();
    JAX_OPS_UNROLL
    for (int i = 0; i < 4 * kSteps; ++i)
      staged[(lane % 4 * 2 + i % 2) * kRows + i / 2 * 8 + lane / 4] = totals.weights[i / 4][i % 4];
    device::sync_warp();
    JAX_OPS_ROLLED
    for (int tap = lane; tap < int(conv.width); tap += kWarp) {
      float total = slow_sums()[tap];
      JAX_OPS_UNROLL
      for (int m = 0; m < 8; ++m)
        total += staged[m * (kRows + 1) + plan.first_place + tap * plan.tap_step];
      block.store_gradient(false, channel(), tap, total);
    }
  }
};

}  // namespace jax_ops::depthwise::sm90_banded
