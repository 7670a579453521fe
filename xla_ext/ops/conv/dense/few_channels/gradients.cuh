// The gather kernel's sums for the parameters' gradients.
#pragma once

#include "ops/conv/dense/few_channels/square.cuh"
#include "ops/conv/finite.cuh"
#include "ops/reduce/team.cuh"

namespace jax_ops::dense::few_channels {

// A square times its windows' terms adds to the weights' gradient, which stays in registers.
template <typename T, bool kLast>
struct ParameterGradients {
  using Loaded = LoadedSquare<T, kLast, !kLast>;
  using Warp = typename Loaded::Warp;
  using Square = typename Warp::Square;
  using Term = typename Warp::Term;
  static constexpr int kColumns = kThinTerms / 8;

  const GatherPlan& plan;
  const Warp& warp;
  Term terms[kColumns];
  Pack<T, 1> loaded[kColumns][8];
  float weights[4][2 * kColumns] = {};
  float biases[4] = {};

  JAX_OPS_DEVICE int term_of(int sum) const { return sum / 2 * 8 + 2 * warp.q + sum % 2; }

  JAX_OPS_DEVICE void prepare() {
    JAX_OPS_UNROLL
    for (int column = 0; column < kColumns; ++column)
      terms[column] = warp.term(8 * column + warp.g, 4 * warp.q);
  }

  // A term that does not exist has sums of its own, which are never stored.
  JAX_OPS_DEVICE void fetch(Square at) {
    JAX_OPS_UNROLL
    for (int i = 0; i < 8 * kColumns; ++i) loaded[i / 8][i % 8] = {};
    warp.load(
        at, terms, summed, [](Term) { return std::true_type{}; },
        [&](int window) { return at.window + 4 * warp.q + window < int(plan.wide.length); },
        loaded);
  }

  // Where x is the wide side, a NaN in it must not meet the zero of a dy that does not exist.
  JAX_OPS_DEVICE bool needs_care(Square at, const Loaded& square) const {
    if (warp.is_inside(at)) return false;
    const float zero = zero_if_finite<32>([&](int i) { return square.value(i / 8, i % 8); });
    return device::any_lane(zero != 0);
  }

  JAX_OPS_DEVICE void add_one_by_one(Square at) {
    JAX_OPS_ROLLED
    for (int i = 0; i < 8 * kColumns * kSquare; ++i) {
      const int window = i % kSquare, sum = i / kSquare;
      const int channel = 4 * warp.g + sum / (2 * kColumns);
      const int line = kLast ? window : channel, element = kLast ? channel : window;
      const Term term = warp.term(term_of(sum % (2 * kColumns)), window);
      if (!warp.has(at, line, element) || !warp.is_inside(term, at.window)) continue;
      const float product = load_value(warp.moved(warp.wide(plan.wide.data, line, element), at)) *
                            load_value(warp.address(at, term));
      JAX_OPS_UNROLL
      for (int j = 0; j < 8 * kColumns; ++j)
        weights[j / (2 * kColumns)][j % (2 * kColumns)] += j == sum ? product : 0;
    }
  }

  // Eight lanes share each channel of dy.
  JAX_OPS_DEVICE float sum_thin(Square at) const {
    const int channel = least(warp.g / 2, plan.thin_channels - 1), first = warp.g % 2 * 4 + warp.q;
    Pack<T, 1> values[4] = {};
    JAX_OPS_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Term term = warp.term_at(channel, first + 8 * i);
      values[i].load_if(warp.is_inside(term, at.window), warp.address(at, term));
    }
    return (values[0][0] + values[1][0]) + (values[2][0] + values[3][0]);
  }

  // The first `halo` windows of the square belong to another. Leaves it in `rows` if x is thin.
  JAX_OPS_DEVICE void add(Square at, const Loaded& square, bool x_is_thin, int halo, Rows& rows) {
    const auto add_biases = [&](auto counts) {
      JAX_OPS_UNROLL
      for (int i = 0; i < 32; ++i) {
        if (counts(i / 4)) biases[i % 4] += square.value(i % 4, i / 4);
      }
    };
    if (!x_is_thin) {
      if (plan.sums.of[1].data && warp.first_channel == 0) biases[0] += sum_thin(at);
      if (!JAX_OPS_LIKELY(!needs_care(at, square))) return add_one_by_one(at);
    } else if (halo > 0) {
      const auto is_own = [&](int i) { return summed(i) >= halo - 4 * warp.q; };
      add_biases(is_own);
      JAX_OPS_UNROLL
      for (int i = 0; i < 8 * kColumns; ++i) {
        if (!is_own(i % 8)) loaded[i / 8][i % 8] = {};
      }
    } else {
      add_biases([](int) { return true; });
    }
    square.round(rows);
    JAX_OPS_UNROLL
    for (int column = 0; column < kColumns; ++column) {
      if (column > 0 && 8 * column >= plan.terms) break;
      uint32_t factors[8];
      JAX_OPS_UNROLL
      for (int i = 0; i < 8; ++i) factors[i] = as_factor<T>(loaded[column][i][0]);
      JAX_OPS_UNROLL
      for (int step = 0; step < 4; ++step) multiply_square(weights, rows, factors, column, step);
    }
  }

  // Adds up the warps that lie along the same channels.
  JAX_OPS_DEVICE void store() const {
    const int channels = plan.across.divisor() * kSquare;
    float* mine = device::shared<float>() + warp.index * kSquare * kTotalsPitch;
    device::sync_block();
    JAX_OPS_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int channel = 4 * warp.g + i;
      JAX_OPS_UNROLL
      for (int j = 0; j < 2 * kColumns; ++j)
        mine[channel * kTotalsPitch + term_of(j)] = weights[i][j];
      const float bias = reduce::sum_lanes(biases[i], 1, plan.x_is_thin ? 4 : 8);
      if (warp.q == 0 && (plan.x_is_thin || (i == 0 && warp.g % 2 == 0)))
        mine[(plan.x_is_thin ? channel : warp.g / 2) * kTotalsPitch + kThinTerms] = bias;
    }
    device::sync_block();
    const int first = warp.first_channel - warp.across * kSquare;
    const int64_t instance = warp.instance;
    const int me = device::thread_index(), alongs = plan.windows / kSquare, term = me % 4 * 4;
    JAX_OPS_ROLLED
    for (int own = me / 4; own < least(channels, plan.channels - first) && term < plan.terms;
         own += device::thread_count() / 4) {
      const float* from = device::shared<float>() + own * kTotalsPitch + term;
      float totals[4] = {};
      JAX_OPS_ROLLED
      for (int along = 0; along < alongs; ++along, from += channels * kTotalsPitch) {
        const auto four = Pack<float, 4>::load_shared(from);
        JAX_OPS_UNROLL
        for (int i = 0; i < 4; ++i) totals[i] += four[i];
      }
      JAX_OPS_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (term + i >= plan.terms) break;
        reduce::store_sum(
            plan.sums.of[0], warp.split,
            instance * plan.channels * plan.terms + warp.weight_index(first + own, term + i),
            totals[i]);
      }
    }
    const int count = plan.x_is_thin ? plan.channels : plan.thin_channels;
    if (plan.sums.of[1].data && me < least(channels, count - first)) {
      reduce::store_sum(plan.sums.of[1], warp.split, instance * count + first + me,
                        sum_lines(device::shared<float>() + me * kTotalsPitch + kThinTerms,
                                  channels * kTotalsPitch, alongs));
    }
  }
};

}  // namespace jax_ops::dense::few_channels
