#pragma once

#include "ops/dense/thin.cuh"
#include "ops/reduce/team.cuh"

namespace jax_ops::dense {

// A square times its windows' terms adds to the weights' gradient, which stays in registers. Times
// the weights, it gives what each term of each window adds to the thin side. The tensor cores want
// the square one way round for each, so it is loaded twice, the second time from L1.
template <typename T, bool kLast>
struct Gather {
  static constexpr int kThreads = kGatherWarps * kWarp, kMinBlocks = 1;
  static constexpr int kColumns = kThinTerms / 8, kTotalsPitch = kThinTerms + 1;
  using Warp = ThinWarp<T, kLast>;
  using Square = typename Warp::Square;
  using Term = typename Warp::Term;
  using Packs = Pack<T, 4>[8];
  using Terms = Pack<T, 1>[kColumns][8];
  using Values = float[4][8];
  using Factors = uint32_t[kColumns][8];
  using Sums = float[4][2 * kColumns];

  struct Place : Square {
    const T* corner;
  };

  struct Totals {
    Sums weights;
    float biases[4];
  };

  GatherPlan plan;

  // The lane's i-th row of a product that sums along the square's lines, or else across them.
  static JAX_OPS_DEVICE int row_of(const Warp& warp, bool along_lines, int i) {
    return along_lines ? 8 * i + warp.g : 4 * warp.g + i;
  }

  // The lane's i-th index of either sum, less 4 * q.
  static JAX_OPS_DEVICE int summed(int i) { return i / 4 * 16 + i % 4; }

  static JAX_OPS_DEVICE int term_of(const Warp& warp, int sum) {
    return sum / 2 * 8 + 2 * warp.q + sum % 2;
  }

  JAX_OPS_DEVICE Place locate(const Warp& warp, int item) const {
    const Square at = warp.square(item);
    return {at, device::keep(static_cast<const T*>(plan.wide.data) + warp.offset(at, 0, 0))};
  }

  // Zeros for what lies outside the row.
  template <bool kAlongLines>
  JAX_OPS_DEVICE void load(const Warp& warp, Place at, Packs& packs) const {
    const int line = kAlongLines ? warp.g : 4 * warp.q,
              element = 4 * (kAlongLines ? warp.q : warp.g);
    const int64_t line_bytes = warp.line_stride() * int{sizeof(T)};
    const auto run = [&](auto has) {
      const T* from = at.corner + line * warp.line_stride() + element;
      JAX_OPS_UNROLL
      for (int i = 0; i < 8; ++i) {
        packs[i] = {};
        if constexpr (kAlongLines) {
          packs[i].load_if(has(line + i / 2 * 8, element + i % 2 * 16), from + i % 2 * 16);
          if (i % 2) from = device::advanced(from, 8 * line_bytes);
        } else {
          packs[i].load_if(has(line + summed(i), element), from);
          from = device::advanced(from, (summed(i + 1) - summed(i)) * line_bytes);
        }
      }
    };
    if (JAX_OPS_LIKELY(warp.has_all(at))) {
      run([](int, int) { return std::true_type{}; });
    } else {
      run([&](int own_line, int own_element) { return warp.has(at, own_line, own_element); });
    }
  }

  template <bool kAlongLines>
  static JAX_OPS_DEVICE void unpack(const Packs& packs, Values& values) {
    JAX_OPS_UNROLL
    for (int i = 0; i < 32; ++i)
      values[i / 8][i % 8] = kAlongLines ? packs[i / 4][i % 4] : packs[i % 8][i / 8];
  }

  JAX_OPS_DEVICE void prefetch(const Warp& warp, Place at) const {
    const int line = device::thread_index() % kWarp;
    if (warp.has(at, line, 0)) device::prefetch(at.corner + line * warp.line_stride());
  }

  JAX_OPS_DEVICE void multiply(Sums& sums, const Values& values, const Factors& factors) const {
    uint32_t rows[4][8];
    JAX_OPS_UNROLL
    for (int i = 0; i < 32; ++i) rows[i / 8][i % 8] = as_factor<T>(values[i / 8][i % 8]);
    JAX_OPS_UNROLL
    for (int column = 0; column < kColumns; ++column) {
      if (column > 0 && 8 * column >= plan.terms) break;
      JAX_OPS_UNROLL
      for (int step = 0; step < 4; ++step)
        multiply_square(sums, rows, factors[column], column, step);
    }
  }

  // Where x is the wide side, a NaN in it must not meet the zero of a dy that does not exist.
  JAX_OPS_DEVICE bool needs_care(const Warp& warp, Square at, const Values& values) const {
    if (plan.x_is_thin || warp.is_inside(at)) return false;
    float zero = 0;
    JAX_OPS_UNROLL
    for (int i = 0; i < 32; ++i) zero += 0 * values[i / 8][i % 8];
    return device::any_lane(zero != 0);
  }

  JAX_OPS_DEVICE void add_one_by_one(const Warp& warp, Place at, Sums& sums) const {
    JAX_OPS_ROLLED
    for (int i = 0; i < 8 * kColumns * kSquare; ++i) {
      const int window = i % kSquare, sum = i / kSquare;
      const int channel = row_of(warp, !kLast, sum / (2 * kColumns));
      const int line = kLast ? window : channel, element = kLast ? channel : window;
      const Term term = warp.term(term_of(warp, sum % (2 * kColumns)));
      if (!warp.has(at, line, element) || !warp.is_inside(term, at.window + window)) continue;
      const float product = load_value(at.corner + line * warp.line_stride() + element) *
                            load_value(warp.address(at, term, window));
      JAX_OPS_UNROLL
      for (int j = 0; j < 8 * kColumns; ++j)
        sums[j / (2 * kColumns)][j % (2 * kColumns)] += j == sum ? product : 0;
    }
  }

  // Eight lanes share each channel of dy.
  JAX_OPS_DEVICE float sum_thin(const Warp& warp, Square at) const {
    const int channel = warp.g / 2, first = device::thread_index() % 8;
    const Term term{least(channel, plan.thin_channels - 1) * int(plan.thin.channel_stride), 0};
    Pack<T, 1> loaded[4] = {};
    JAX_OPS_UNROLL
    for (int i = 0; i < 4; ++i) {
      loaded[i].load_if(warp.is_inside(term, at.window + first + 8 * i),
                        warp.address(at, term, first + 8 * i));
    }
    return (loaded[0][0] + loaded[1][0]) + (loaded[2][0] + loaded[3][0]);
  }

  template <typename Counts>
  static JAX_OPS_DEVICE void add_biases(const Values& values, Counts counts, Totals& totals) {
    JAX_OPS_UNROLL
    for (int i = 0; i < 32; ++i) {
      if (counts(i / 4)) totals.biases[i % 4] += values[i % 4][i / 4];
    }
  }

  // Loads what an item needs first.
  JAX_OPS_DEVICE void fetch(const Warp& warp, Place at, const Term (&terms)[kColumns], Packs& packs,
                            Terms& loaded) const {
    JAX_OPS_UNROLL
    for (int i = 0; i < 8 * kColumns; ++i) loaded[i / 8][i % 8] = {};
    if (!plan.sums.of[0].data) return load<kLast>(warp, at, packs);
    load<!kLast>(warp, at, packs);
    // A term that does not exist has sums of its own, which are never stored.
    warp.load(
        at, terms, 4 * warp.q, summed, [](Term) { return std::true_type{}; },
        [&](int window) { return at.window + window < int(plan.wide.length); }, loaded);
  }

  JAX_OPS_DEVICE void add_gradients(const Warp& warp, Place at, const Packs& packs,
                                    const Terms& loaded, Totals& totals) const {
    Values values;
    unpack<!kLast>(packs, values);
    const int halo = plan.halo - warp.along * kSquare;
    const auto is_own = [&](int i) { return 4 * warp.q + summed(i) >= halo; };
    if (plan.sums.of[1].data && plan.x_is_thin) {
      if (halo > 0) {
        add_biases(values, is_own, totals);
      } else {
        add_biases(values, [](int) { return true; }, totals);
      }
    } else if (plan.sums.of[1].data && warp.first_channel == 0) {
      totals.biases[0] += sum_thin(warp, at);
    }
    if (!JAX_OPS_LIKELY(!needs_care(warp, at, values)))
      return add_one_by_one(warp, at, totals.weights);
    Factors factors;
    JAX_OPS_UNROLL
    for (int i = 0; i < 8 * kColumns; ++i)
      factors[i / 8][i % 8] = as_factor<T>(loaded[i / 8][i % 8][0]);
    if (halo > 0) {
      JAX_OPS_UNROLL
      for (int i = 0; i < 8 * kColumns; ++i) {
        if (!is_own(i % 8)) factors[i / 8][i % 8] = 0;
      }
    }
    multiply(totals.weights, values, factors);
  }

  JAX_OPS_DEVICE void stage_terms(const Warp& warp, const Packs& packs, const Factors& weights,
                                  float* staged) const {
    Values values;
    unpack<kLast>(packs, values);
    Sums sums = {};
    multiply(sums, values, weights);
    staged += warp.across * plan.terms * plan.pitch + warp.along * kSquare + row_of(warp, kLast, 0);
    JAX_OPS_UNROLL
    for (int j = 0; j < 2 * kColumns; ++j) {
      if (term_of(warp, j) >= plan.terms) continue;
      float* to = staged + term_of(warp, j) * plan.pitch;
      const float own[] = {sums[0][j], sums[1][j], sums[2][j], sums[3][j]};
      if constexpr (!kLast) Pack<float, 4>::of(own).store_shared(to);
      JAX_OPS_UNROLL
      for (int i = 0; i < 4 && kLast; ++i) to[8 * i] = own[i];
    }
  }

  // The item owns the positions from where its first owned window begins to where the next item's
  // does. Either the stride or the dilation is 1.
  JAX_OPS_DEVICE void store_thin(const Warp& warp, Square at, const float* staged) const {
    const int stride = plan.stride.divisor(), taps = plan.taps.divisor();
    const int start = (at.window - warp.along * kSquare + plan.halo) * stride - plan.pad;
    const int64_t row = (int64_t{warp.group} * plan.batch + at.row) * plan.thin.batch_stride;
    const int next_square = plan.terms * plan.pitch;
    JAX_OPS_ROLLED
    for (int i = device::thread_index(); i < plan.thin_channels * plan.owned.divisor();
         i += device::thread_count()) {
      const auto [channel, own] = plan.owned.divide(i);
      if (unsigned(start + own) >= unsigned(plan.thin.length)) continue;
      const auto [window, phase] = plan.stride.divide(own);
      const float bias = load_bias<float>(plan.bias, warp.group, channel);
      const float* from = staged + (channel * taps + phase) * plan.pitch + plan.halo + window;
      float total = 0;
      JAX_OPS_ROLLED
      for (int square = 0; square < plan.across.divisor(); ++square, from += next_square) {
        const float* term = from;
        JAX_OPS_ROLLED
        for (int tap = phase; tap < taps; tap += 4 * stride) {
          float four[4];
          JAX_OPS_UNROLL
          for (int j = 0; j < 4; ++j, term += stride * plan.pitch - plan.dilation)
            four[j] = tap + j * stride < taps ? *term : 0;
          total += (four[0] + four[1]) + (four[2] + four[3]);
        }
      }
      total += bias;
      const int64_t offset = row + (channel * int(plan.thin.channel_stride) +
                                    (start + own) * int(plan.thin.position_stride));
      if (plan.before) store_value(static_cast<T*>(plan.before) + offset, total);
      activate<1>(plan.activation, &total);
      store_value(static_cast<T*>(plan.result) + offset, total);
    }
  }

  // Adds up the warps that lie along the same channels.
  JAX_OPS_DEVICE void store_gradients(const Warp& warp, const Totals& totals) const {
    const int channels = plan.across.divisor() * kSquare;
    float* mine =
        device::shared<float>() + (warp.along * channels + warp.across * kSquare) * kTotalsPitch;
    device::sync_block();
    JAX_OPS_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int channel = row_of(warp, !kLast, i);
      JAX_OPS_UNROLL
      for (int j = 0; j < 2 * kColumns; ++j)
        mine[channel * kTotalsPitch + term_of(warp, j)] = totals.weights[i][j];
      const float bias = reduce::sum_lanes(totals.biases[i], 1, plan.x_is_thin ? 4 : 8);
      if (plan.x_is_thin ? warp.q == 0 : i == 0 && device::thread_index() % 8 == 0)
        mine[(plan.x_is_thin ? channel : warp.g / 2) * kTotalsPitch + kThinTerms] = bias;
    }
    device::sync_block();
    const int biases = plan.x_is_thin ? plan.channels : plan.thin_channels;
    JAX_OPS_ROLLED
    for (int i = device::thread_index(); i < channels * (plan.terms + 1);
         i += device::thread_count()) {
      const auto [own, term] = plan.totals.divide(i);
      const int channel = warp.first_channel - warp.across * kSquare + own;
      const bool is_bias = term == plan.terms;
      if (is_bias ? !plan.sums.of[1].data || channel >= biases : channel >= plan.channels) continue;
      const float* from =
          device::shared<float>() + own * kTotalsPitch + (is_bias ? kThinTerms : term);
      float total = 0;
      JAX_OPS_UNROLL_BY_4
      for (int along = 0; along < plan.windows / kSquare; ++along)
        total += from[along * channels * kTotalsPitch];
      const int64_t group = warp.group;
      reduce::store_sum(plan.sums.of[is_bias], warp.part,
                        is_bias
                            ? group * biases + channel
                            : group * plan.channels * plan.terms + warp.weight_index(channel, term),
                        total);
    }
  }

  JAX_OPS_DEVICE void operator()() const {
    const Warp warp(plan);
    Place next = locate(warp, warp.part);
    Term terms[kColumns];
    JAX_OPS_UNROLL
    for (int column = 0; column < kColumns; ++column)
      terms[column] = warp.term(8 * column + warp.g);
    Packs packs;
    Terms loaded;
    fetch(warp, next, terms, packs, loaded);
    Factors weights = {};
    if (plan.result) {
      JAX_OPS_UNROLL
      for (int i = 0; i < 8 * kColumns; ++i)
        weights[i / 8][i % 8] = warp.weight(4 * warp.q + summed(i % 8), i / 8 * 8 + warp.g);
    }
    Totals totals{};
    JAX_OPS_ROLLED
    for (int item = warp.part, half = 0; item < plan.items; item += plan.parts, half ^= 1) {
      const Place at = next;
      // The last item loads itself again, since a load that may not happen would hold registers.
      next = locate(warp, item + plan.parts < plan.items ? item + plan.parts : item);
      prefetch(warp, next);
      if (plan.sums.of[0].data) {
        add_gradients(warp, at, packs, loaded, totals);
        if (plan.result) load<kLast>(warp, at, packs);
      }
      float* staged = device::shared<float>() + half * plan.half_floats;
      if (plan.result) stage_terms(warp, packs, weights, staged);
      // The next square travels while this one's terms are added up.
      fetch(warp, next, terms, packs, loaded);
      if (!plan.result) continue;
      device::sync_block();
      store_thin(warp, at, staged);
    }
    if (plan.sums.of[0].data) store_gradients(warp, totals);
  }
};

}  // namespace jax_ops::dense
