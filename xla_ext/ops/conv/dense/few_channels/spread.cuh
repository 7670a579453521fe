#pragma once

#include "ops/conv/dense/few_channels/warp.cuh"

namespace jax_ops::dense::few_channels {

// A square is its channels' weights times its windows' terms. Its lines are the columns of that
// product, and the rows are shuffled so that a lane has four adjacent elements of each.
template <typename T, bool kLast>
struct SpreadKernel {
  static constexpr int kThreads = kSpreadWarps * kWarp, kMinBlocks = 2;
  using Warp = SquareWarp<T, kLast>;
  using Square = typename Warp::Square;
  using Factors = uint32_t[4][kThinTerms / 4];
  using Sums = float[4][8];

  SpreadPlan plan;

  // The line of a lane's i-th sums.
  static JAX_OPS_DEVICE int line_of(const Warp& warp, int i) {
    return 2 * warp.q + i / 2 * 8 + i % 2;
  }

  // The last tap of every fourth window, in each channel.
  JAX_OPS_DEVICE void prefetch(const Warp& warp, Square at) const {
    const auto term = warp.term_at(least(warp.q, plan.thin_channels - 1),
                                   (4 * warp.g + 3) * plan.stride.divisor() + plan.last_tap);
    if (warp.is_inside(term, at.window)) device::prefetch(warp.address(at, term));
  }

  // With overlapping squares, each sector is stored whole, by the square in whose step it begins.
  JAX_OPS_DEVICE bool owns(const Warp& warp, const T* vector) const {
    if (kLast || kIsHalf<T> || plan.square_step == kSquare) return true;
    const int first = warp.g - int(reinterpret_cast<uintptr_t>(vector) / kVectorBytes % 2);
    return unsigned(first) < kOverlappedStep / 4;
  }

  JAX_OPS_DEVICE void store(const Warp& warp, Square at, const Sums& sums) const {
    float values[32];
    JAX_OPS_UNROLL
    for (int i = 0; i < 32; ++i) values[i] = sums[i % 4][i / 4];
    const auto lines = from_registers<T, 4>([&](T* array, auto visit) {
      T* to = warp.moved(warp.wide(array, line_of(warp, 0), 4 * warp.g), at);
      JAX_OPS_UNROLL
      for (int i = 0; i < 8; ++i) {
        visit(i, bool(warp.has(at, line_of(warp, i), 4 * warp.g) & owns(warp, to)), to);
        to = device::advanced(to, warp.line_stride() * (i % 2 ? 7 : 1) * int{sizeof(T)});
      }
    });
    finish<32>(plan.epilogue, values, lines, plan.wide.data, plan.preactivation);
  }

  JAX_OPS_DEVICE void operator()() const {
    const Warp warp(plan);
    typename Warp::Term terms[4];
    JAX_OPS_UNROLL
    for (int i = 0; i < 4; ++i) terms[i] = warp.term(4 * i + warp.q, kLast ? warp.g : 4 * warp.g);
    Pack<T, 1> loaded[4][4] = {};
    const auto fetch = [&](Square at) {
      warp.load(
          at, terms, [](int i) { return kLast ? 8 * i : i; },
          [](auto term) { return term.exists(); }, [](int) { return true; }, loaded);
    };
    Square next = warp.square(warp.split);
    fetch(next);

    Factors weights;
    warp.load_weights([&](int i) { return kLast ? 4 * warp.g + i : warp.g + 8 * i; },
                      [&](int j) { return 4 * j + warp.q; },
                      [&](int i, int j) -> uint32_t& { return weights[i][j]; },
                      std::integer_sequence<int, 4, 4>{});
    float biases[kLast ? 4 : 8] = {};
    if (plan.epilogue.bias.data) {
      JAX_OPS_UNROLL
      for (int i = 0; i < (kLast ? 4 : 8); ++i) {
        biases[i] = load_bias<float>(plan.epilogue, warp.instance,
                                     warp.nearest(kLast ? 4 * warp.g + i : line_of(warp, i)));
      }
    }

    JAX_OPS_ROLLED
    for (int item = warp.split; item < plan.items; item += plan.splits) {
      if (item + 2 * plan.splits < plan.items) prefetch(warp, warp.square(item + 2 * plan.splits));
      Sums sums;
      JAX_OPS_UNROLL
      for (int i = 0; i < 32; ++i) sums[i / 8][i % 8] = biases[kLast ? i / 8 : i % 8];
      Factors windows;
      JAX_OPS_UNROLL
      for (int step = 0; step < kThinTerms / 8; ++step) {
        if (step > 0 && 8 * step >= plan.terms) break;
        JAX_OPS_UNROLL
        for (int i = 8 * step; i < 8 * step + 8; ++i)
          windows[i % 4][i / 4] = as_factor<T>(loaded[i / 4][i % 4][0]);
        JAX_OPS_UNROLL
        for (int i = 0; i < 4; ++i)
          multiply_square(sums, kLast ? weights : windows, (kLast ? windows : weights)[i], i, step);
      }
      // The next square's terms travel while this one is stored.
      const Square at = next;
      if (item + plan.splits < plan.items) fetch(next = warp.square(item + plan.splits));
      store(warp, at, sums);
    }
  }
};

}  // namespace jax_ops::dense::few_channels
