// The slim kernel's teams that make y or dx.
#pragma once

#include <utility>

#include "device/activation.cuh"
#include "ops/dense/slim_tile.cuh"

namespace jax_ops::dense {

// Where in the result's spans a set's first out goes, for one phase of a window.
JAX_OPS_DEVICE int result_offset(const SlimPlan& plan, int window, int phase) {
  const SlimProduct& p = plan.product;
  const Spans& spans = p.result;
  const Place place(plan.own, window);
  const int position = place.index * p.phases + phase,
            panel = spans.swizzled ? position / kTileRows : 0;
  if (!p.has_matrices && (place.run >= spans.runs.count || position >= spans.runs.length))
    return kNowhere;
  return place.run * spans.run_pitch + panel * spans.box_pitch +
         (position - panel * kTileRows) * spans.position_pitch;
}

JAX_OPS_DEVICE uint32_t& places_of(const SlimProduct& p, int job) {
  return shared_at<uint32_t>(
      p.places_offset)[job * kTeamThreads + own_thread() % unsigned{kTeamThreads}];
}

// For each job of its team, where the thread's row of the first matrices goes, or else its two rows
// of sums.
JAX_OPS_DEVICE void write_places(const SlimPlan& plan, int warp) {
  const SlimProduct& p = plan.product;
  const int lane = own_lane(), line = p.result.unit ? lane % 8 : 0;
  JAX_OPS_ROLLED
  for (int job = warp / 4; job < p.jobs; job += p.teams) {
    const auto [phase, row_tile] = p.row_tiles.divide(job);
    const int first = row_tile * kTileRows + warp % 4 * 16;
    const uint32_t own =
        result_offset(plan, first + (p.has_matrices ? lane % 16 - line : lane / 4), phase);
    places_of(p, job) =
        p.has_matrices ? (own ^ p.result.swizzled * line * kOctet) +
                             (lane / 16 * kOctet + line) * p.result.channel_pitch
                       : own | uint32_t(result_offset(plan, first + lane / 4 + 8, phase)) << 16;
  }
}

template <typename T, int N>
struct SlimProductTeam {
  using Sums = float[1][N / 2];

  const SlimPlan& plan;

  JAX_OPS_DEVICE void start(Sums& sums, const float* biases) const {
    if (plan.product.bias.data) {
      JAX_OPS_UNROLL
      for (int j = 0; j < N / 8; ++j) {
        const auto four = Pack<float, 4>::load_shared(biases + 16 * j);
        JAX_OPS_UNROLL
        for (int i = 0; i < 4; ++i) sums[0][4 * j + i] = four[i];
      }
    } else {
      JAX_OPS_UNROLL
      for (int i = 0; i < N / 2; ++i) sums[0][i] = 0;
    }
  }

  JAX_OPS_DEVICE void multiply(Sums& sums, const char* rows, const char* weights, int step,
                               int end) const {
    const auto run = [&]<int kSteps>(std::integral_constant<int, kSteps>) {
      JAX_OPS_ROLLED
      for (; step + kSteps <= end; step += kSteps) {
        device::start_shared_product<T, N, kSteps>(sums, rows, plan.inputs[0].strip_slots,
                                                   plan.product.step_slots, weights, N + 1, step);
        device::await_products<0>(sums);
      }
      return step == end;
    };
    // Products that are in flight across a branch make the compiler wait for every one.
    [&]<int... kSteps>(std::integer_sequence<int, kSteps...>) {
      (run(std::integral_constant<int, kSteps>{}) || ...);
    }(std::integer_sequence<int, 12, 8, 5, 4, 2, 1>{});
  }

  // `to` is where the spans hold the set's first out.
  template <bool kMatrices>
  JAX_OPS_DEVICE void put(const Sums& sums, uint16_t* to, uint32_t places) const {
    const SlimProduct& p = plan.product;
    const int pitch = p.result.channel_pitch;
    if constexpr (kMatrices) {
      to += places;
      if (p.result.unit == 0) {
        JAX_OPS_UNROLL
        for (int j = 0; j < N / 16; ++j)
          device::write_rounded<T, false>(to + 16 * j, sums[0] + 8 * j);
      } else {
        JAX_OPS_UNROLL
        for (int j = 0; j < N / 16; ++j)
          device::write_rounded<T, true>(to + 16 * j * pitch, sums[0] + 8 * j);
      }
    } else {
      const int first = own_lane() % 4 * 2;
      JAX_OPS_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int offset = places >> i / 2 * 16 & 0xffff, out = first + i % 2;
        if (offset == kNowhere) continue;
        uint16_t* column = to + (offset ^ p.result.swizzled * out * kOctet) + out * pitch;
        JAX_OPS_UNROLL
        for (int j = 0; j < N / 8; ++j) {
          const uint32_t bits = device::round_pair<T>(sums[0][4 * j + i], 0);
          if (8 * j + kSlimStep < N || out + 8 * j < p.outs)
            device::write_shared<2>(column + 8 * j * pitch, &bits);
        }
      }
    }
  }

  template <bool kMatrices>
  JAX_OPS_DEVICE void work(int turn, int team) const {
    const SlimProduct& p = plan.product;
    const int slots = plan.inputs[0].strip_slots;
    uint16_t* spans = spans_of(p.result, turn & 1);
    if (!kMatrices) spans += skew_of(SlimRecord::of(plan, turn).result);
    JAX_OPS_ROLLED
    for (int job = team; job < p.jobs; job += p.teams) {
      const auto [phase, row_tile] = p.row_tiles.divide(job);
      const uint32_t places = places_of(p, job);
      const int first = p.phase_steps[phase], end = p.phase_steps[phase + 1];
      const char* rows = strips_of(plan.inputs[0], turn) + row_tile * kTileRows * kVectorBytes;
      const char* weights = shared_at(p.weights_offset);
      const float* biases = shared_at<float>(p.biases_offset) + own_lane() % 4 * 4;
      uint16_t* to = spans;
      JAX_OPS_ROLLED
      for (int left = plan.sets; left > 0; --left) {
        Sums sums;
        start(sums, biases);
        multiply(sums, rows, weights, first, end);
        if (!JAX_OPS_LIKELY(p.activation.kind == Activation::kNone)) {
          // Two buffers on, and `bytes` counts half as many elements.
          if (p.before) put<kMatrices>(sums, to + p.result.bytes, places);
          activate<N / 2>(p.activation, sums[0]);
        }
        put<kMatrices>(sums, to, places);
        rows += p.steps_of_tap * slots * kStepBytes, weights += p.set_bytes, biases += 2 * N;
        to += N * p.result.channel_pitch;
      }
    }
  }
};

}  // namespace jax_ops::dense
