// How the gather kernel makes the thin side.
#pragma once

#include "ops/conv/dense/few_channels/square.cuh"

namespace jax_ops::dense::few_channels {

// A square times the weights gives what each term of each window adds to the thin side. Each goes
// to the column of the position that it adds to, so a result is the sum of some adjacent lines.
template <typename T, bool kLast>
struct ThinSide {
  using Loaded = LoadedSquare<T, kLast, kLast>;
  using Warp = typename Loaded::Warp;
  using Square = typename Warp::Square;

  const GatherPlan& plan;
  const Warp& warp;
  uint32_t weights[2][8];  // of terms g and g + 8
  int places[2];           // of their sums; negative if there is no such term

  JAX_OPS_DEVICE int first_line(int channel, int phase) const {
    return (channel * plan.phases + phase) * plan.phase_lines;
  }

  JAX_OPS_DEVICE void prepare() {
    warp.load_weights([&](int j) { return 4 * warp.q + summed(j); },
                      [&](int half) { return 8 * half + warp.g; },
                      [&](int j, int half) -> uint32_t& { return weights[half][j]; },
                      std::integer_sequence<int, 8, 2>{});
    JAX_OPS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto [channel, tap] = plan.taps.divide(8 * half + warp.g);
      const auto [later, phase] = plan.stride.divide(tap);
      const int line = first_line(channel, phase) + later * plan.across.divisor() + warp.across,
                column = warp.along * kSquare + 8 * warp.q + later * plan.dilation;
      places[half] = device::keep(channel < plan.thin_channels ? line * plan.pitch + column : -1);
    }
  }

  // The square's rows are the product's columns, so a lane gets eight adjacent windows.
  JAX_OPS_DEVICE void stage(const Rows& rows, float* staged) const {
    float sums[2][4][2] = {};
    JAX_OPS_UNROLL
    for (int n = 0; n < 16; ++n) {
      const int i = n % 4, j = n / 4 * 2;
      device::mma_m16n8k8(sums[0][i], sums[1][i], weights[0] + j, weights[1] + j, rows[i] + j);
    }
    JAX_OPS_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (places[half] < 0) continue;
      JAX_OPS_UNROLL
      for (int window = 0; window < 8; ++window)
        staged[places[half] + window] = sums[half][window % 4][window / 4];
    }
  }

  // The item owns the positions from where its first owned window begins to where the next item's
  // does. Either the stride or the dilation is 1.
  JAX_OPS_DEVICE void store(Square at, const float* staged) const {
    const int start =
        (at.window - warp.along * kSquare + plan.halo) * plan.stride.divisor() - plan.pad;
    const int64_t row = int64_t{warp.instance * plan.batch + at.row} * int(plan.thin.batch_stride);
    JAX_OPS_ROLLED
    for (int i = device::thread_index(); i < plan.results; i += device::thread_count()) {
      const auto [channel, own] = plan.owned.divide(i);
      if (unsigned(start + own) >= unsigned(plan.thin.length)) continue;
      const auto [window, phase] = plan.stride.divide(own);
      const float bias = load_bias<float>(plan.epilogue, warp.instance, channel);
      const float* from = staged + first_line(channel, phase) * plan.pitch + plan.halo + window;
      const int lines = plan.phase_lines - (phase < plan.full_phases ? 0 : plan.across.divisor());
      float total = sum_lines(from, plan.pitch, lines) + bias;
      const int64_t offset = row + (channel * int(plan.thin.channel_stride) +
                                    (start + own) * int(plan.thin.position_stride));
      finish<1>(plan.epilogue, &total, pack_at<T, 1>(offset), plan.result, plan.preactivation);
    }
  }
};

}  // namespace jax_ops::dense::few_channels
