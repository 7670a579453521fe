// Filters of any length, in any type. Every pass correlates a source with a filter:
//
//   pass    source   filter                  outputs
//   fprop   x        the weights             y
//   dgrad   dy       the weights, reversed   dx
//   wgrad   x        dy                      dweight
//
// A block is one warp. It has kLongOutputs outputs of one channel and one phase of the dilation,
// and goes through those pieces of the filter that meet the source. Each number is the exact sum of
// up to three bfloat16 terms, and every pair of terms is multiplied.
#pragma once

#include "device/matrix.cuh"
#include "ops/conv/depthwise/common/block.cuh"
#include "ops/conv/depthwise/sm90_banded/plan.h"

namespace jax_ops::depthwise::sm90_banded {

// Element i lies at `origin + i * step`. Those outside [begin, end) are zeros. If T is void, the
// type is known only at run time.
template <typename T>
struct Sequence {
  const void* data;
  int64_t origin, step;
  int begin, end;
  Type type;

  JAX_OPS_DEVICE bool has(int i) const { return begin <= i && i < end; }

  JAX_OPS_DEVICE float operator[](int i) const {
    if constexpr (std::is_void_v<T>) {
      const float value = load_as<float>(data, type, origin + clamped(i, begin, end - 1) * step);
      return has(i) ? value : 0;
    } else {
      Pack<T, 1> one{};
      one.load_if(has(i), static_cast<const T*>(data) + (origin + i * step));
      return one[0];
    }
  }
};

// Output o is the sum over j of filter[j] * source[o + j].
template <typename T, typename Filter>
struct Correlation {
  static constexpr int kTerms = terms_of(sizeof(T), std::is_same_v<T, f16>);
  static constexpr int kChunks = kLongRun / kBandChunk, kSums = 4 * kChunks;

  Sequence<T> source;
  Sequence<Filter> filter;
  int filter_terms, first_output, outputs, lane;

  // A product has a chunk of each of eight runs.
  static JAX_OPS_DEVICE int output_of(int lane, int i) {
    return (lane % 4 * 2 + i % 2) * kLongRun + i / 2 * 8 + lane / 4;
  }

  JAX_OPS_DEVICE int first_tap() const {
    return most(filter.begin, source.begin + 1 - least(first_output + kLongOutputs, outputs));
  }
  JAX_OPS_DEVICE int last_tap() const { return least(filter.end, source.end - first_output); }

  // Adds the piece of the filter that begins at `tap`.
  JAX_OPS_DEVICE void add(int tap, float (&totals)[kSums]) const {
    Sequence<Filter> piece = filter;
    piece.begin = tap, piece.end = least(tap + kLongPiece, last_tap());
    const int groups = ceil_div(piece.end - tap + kBandChunk - 1, kLongRun);
    device::sync_warp();
    float rest = stage(source, first_output + tap, kLongOutputs + groups * kLongRun, kTerms,
                       [&](int term, int i, Pack<bf16, 1> value) {
                         value.store_shared(windows(term) + i + i / kLongRun * 8);
                       });
    // Word i of a band has taps i and i + 1.
    rest += stage(piece, tap - kBandChunk, groups * kLongRun + kWarp, filter_terms,
                  [&](int term, int i, Pack<bf16, 1> value) {
                    value.store_shared(band(term) + 2 * i);
                    if (i) value.store_shared(band(term) + 2 * i - 1);
                  });
    device::sync_warp();
    // A band's zeros would spread a NaN or an infinity.
    if (!JAX_OPS_LIKELY(!device::any_lane(rest != rest))) return add_slowly(piece, totals);
    JAX_OPS_ROLLED
    for (int group = 0; group < groups; ++group) {
      // Tensor cores cut their sums off, so those stay short, and the small terms come first.
      float sums[kSums] = {};
      JAX_OPS_ROLLED
      for (int pair = kTerms * filter_terms - 1; pair >= 0; --pair)
        multiply(windows(pair % kTerms) + group * (kLongRun + 8),
                 band(pair / kTerms) + 2 * (kBandChunk + group * kLongRun), sums);
      JAX_OPS_UNROLL
      for (int i = 0; i < kSums; ++i) totals[i] += sums[i];
    }
  }

 private:
  // A spare vector follows each run, so that the runs begin in different banks.
  static JAX_OPS_DEVICE bf16* windows(int term) {
    return device::shared<bf16>() + term * (kLongWindowBytes / 2);
  }
  static JAX_OPS_DEVICE bf16* band(int term) {
    return windows(kTerms) + term * (kLongBandBytes / 2);
  }

  // Gives what the terms leave over, which is NaN if any is not finite.
  template <typename From, typename Put>
  JAX_OPS_DEVICE float stage(const From& from, int first, int count, int terms, Put put) const {
    constexpr int kAtOnce = 12;
    float rest = 0;
    JAX_OPS_ROLLED
    for (int start = lane; start < count; start += kAtOnce * kWarp) {
      float values[kAtOnce];
      JAX_OPS_UNROLL
      for (int i = 0; i < kAtOnce; ++i) values[i] = from[first + start + i * kWarp];
      JAX_OPS_ROLLED
      for (int term = 0; term < terms; ++term) {
        JAX_OPS_UNROLL
        for (int i = 0; i < kAtOnce; ++i) {
          const auto rounded = Pack<bf16, 1>::of(values + i);
          if (start + i * kWarp < count) put(term, start + i * kWarp, rounded);
          values[i] -= rounded[0];
        }
      }
      JAX_OPS_UNROLL
      for (const float value : values) rest += value;
    }
    return rest;
  }

  // kLongRun taps. A chunk of the source serves each chunk of outputs, with another of the band.
  JAX_OPS_DEVICE void multiply(const bf16* runs, const bf16* taps, float (&sums)[kSums]) const {
    uint32_t matrices[kChunks][4];
    runs += lane % 8 * (kLongRun + 8) + lane / 8 * 8;
    JAX_OPS_UNROLL
    for (int i = 0; i < kChunks; ++i)
      device::ldmatrix<false>(runs + 32 * i + 32 * i / kLongRun * 8, matrices[i]);
    const uint32_t* words = reinterpret_cast<const uint32_t*>(taps) + lane % 4 * 2 - lane / 4;
    JAX_OPS_UNROLL
    for (int step = 0; step < kChunks; ++step, words += kBandChunk) {
      const uint32_t rows[] = {words[0], words[-8], words[8], words[0]};
      JAX_OPS_UNROLL
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const uint32_t* columns = matrices[(chunk + step) / 2] + (chunk + step) % 2 * 2;
        device::mma_m16n8k16<bf16>(sums + 4 * chunk, rows, columns[0], columns[1]);
      }
    }
  }

  JAX_OPS_DEVICE void add_slowly(const Sequence<Filter>& piece, float (&totals)[kSums]) const {
    bool can_change = true;
    JAX_OPS_ROLLED
    for (int tap = piece.begin; tap < piece.end && can_change; ++tap) {
      const float factor = piece[tap];
      can_change = false;
      JAX_OPS_UNROLL
      for (int i = 0; i < kSums; ++i) {
        const int at = first_output + output_of(lane, i) + tap;
        if (source.has(at)) totals[i] += factor * source[at];
        can_change |= totals[i] == totals[i];
      }
    }
  }
};

template <typename T, bool kWgrad>
struct LongKernel {
  static constexpr bool kNeedsHopper = true;
  static constexpr int kThreads = kWarp, kMinBlocks = 12;
  using Own = Correlation<T, std::conditional_t<kWgrad, T, void>>;

  Convolution conv;
  LongPass pass;
  Arrays arrays;

  // One phase of a row, from `first` on.
  JAX_OPS_DEVICE Sequence<T> phase_of(const Block& block, const Operand& array, int length, int row,
                                      int first) const {
    const int dilation = conv.dilation;
    const int64_t step = conv.channels_last ? conv.channels : 1,
                  channel = conv.channels_last ? block.channel_tile
                                               : block.channel_tile * int64_t{length};
    return {array.data,
            block.instance * array.instance_stride + row * conv.channels * length + channel +
                first * step,
            step * dilation, int(ceil_div(most(-first, 0), dilation)),
            int(ceil_div(most(length - first, 0), dilation))};
  }

  JAX_OPS_DEVICE void operator()() const {
    Block block(conv, pass, arrays);
    const auto [rest, tile] = pass.tiles.divide(block.part);
    block.part = rest;
    if constexpr (kWgrad) {
      sum_weights(block, tile * kLongOutputs);
    } else {
      convolve(block, tile * kLongOutputs);
    }
  }

  JAX_OPS_DEVICE void convolve(const Block& block, int first) const {
    const int lane = device::thread_index(), width = conv.width;
    const auto [row, phase] = pass.phases.divide(block.part);
    const bool back = pass.is_dgrad;
    const int from = back ? conv.out_length : conv.length,
              to = back ? conv.length : conv.out_length;
    const Sequence<T> result =
        phase_of(block, {nullptr, conv.batch * conv.channels * to}, to, row, phase);
    const Operand& weight = arrays.weight;
    const Own own{phase_of(block, back ? arrays.dy : arrays.x, from, row, phase - pass.pad),
                  {weight.data,
                   block.instance * weight.instance_stride + block.channel_tile * conv.width +
                       back * (width - 1),
                   back ? -1 : 1, 0, width, weight.type},
                  pass.filter_terms,
                  first,
                  result.end,
                  lane};
    // A backward pass adds one only if it has no x, and so is a transposed convolution.
    const float bias = back && arrays.x.data
                           ? 0
                           : load_bias<float>(arrays.epilogue, block.instance, block.channel_tile);
    float totals[Own::kSums];
    JAX_OPS_UNROLL
    for (float& total : totals) total = bias;
    JAX_OPS_ROLLED
    for (int tap = own.first_tap(); tap < own.last_tap(); tap += kLongPiece) own.add(tap, totals);

    const auto locate = [&](T* array, auto visit) {
      JAX_OPS_UNROLL
      for (int i = 0; i < Own::kSums; ++i) {
        const int at = first + Own::output_of(lane, i);
        visit(i, at < result.end, array + (result.origin + at * result.step));
      }
    };
    finish<Own::kSums>(arrays.epilogue, totals, from_registers<T, 1>(locate),
                       back ? arrays.dx : arrays.y, nullptr);
  }

  // The parts take turns at the pieces of all rows and phases.
  JAX_OPS_DEVICE void sum_weights(const Block& block, int first) const {
    const int lane = device::thread_index();
    float totals[Own::kSums] = {}, bias = 0;
    JAX_OPS_ROLLED
    for (int item = block.part; item < pass.items; item += pass.splits) {
      const auto [line, piece] = pass.pieces.divide(item);
      const auto [row, phase] = pass.phases.divide(line);
      const Own own{phase_of(block, arrays.x, conv.length, row, phase - pass.pad),
                    phase_of(block, arrays.dy, conv.out_length, row, phase),
                    Own::kTerms,
                    first,
                    int(conv.width),
                    lane};
      const int tap = own.first_tap() + piece * kLongPiece;
      if (arrays.sums.of[0].data && tap < own.last_tap()) own.add(tap, totals);
      if (first || !arrays.sums.of[1].data) continue;
      float sum = 0;
      JAX_OPS_UNROLL
      for (int i = 0; i < ceil_div(kLongPiece, kWarp); ++i) {
        const float value = own.filter[piece * kLongPiece + i * kWarp + lane];
        sum += i * kWarp + lane < kLongPiece ? value : 0;
      }
      bias += sum;
    }
    bias = reduce::sum_lanes(bias);
    if (!first && !lane) block.store_gradient(true, block.channel_tile, 0, bias);
    JAX_OPS_UNROLL
    for (int i = 0; i < Own::kSums; ++i) {
      const int tap = first + Own::output_of(lane, i);
      if (tap < int(conv.width)) block.store_gradient(false, block.channel_tile, tap, totals[i]);
    }
  }
};

}  // namespace jax_ops::depthwise::sm90_banded
