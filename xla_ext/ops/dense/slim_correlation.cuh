// The slim kernel's teams that sum the parameters' gradients.
#pragma once

#include "ops/dense/slim_tile.cuh"

namespace jax_ops::dense {

template <typename T, int N>
struct SlimCorrelationTeam {
  static constexpr int kJobs = slim_jobs(N), kSteps = kTileRows / kSlimStep;

  const SlimPlan& plan;
  int warp;  // among those of the correlation
  float sums[kJobs][1][N / 2] = {};
  float biases[4] = {};  // of the warp's sixteen outs
  int offsets[kJobs];    // of the lane's row in the strips of x

  // One of the warp's two units of a job. Those past the last repeat it.
  struct Unit {
    int set, tap, octet;
    bool exists;
  };

  JAX_OPS_DEVICE int job_of(int k) const { return warp / 4 + k * kSlimCorrelationTeams; }

  JAX_OPS_DEVICE Unit unit_of(int job, int half) const {
    const SlimCorrelation& c = plan.correlation;
    const auto [set, within] = c.jobs_of_set.divide(job);
    const int unit = within * 8 + warp % 4 * 2 + half;
    const auto [tap, octet] = c.octets.divide(least(unit, c.units - 1));
    return {set, tap, octet, unit < c.units};
  }

  // Where the lane's row of the four matrices of a step lies.
  static JAX_OPS_DEVICE int offset_of(const SlimInput& input, int strip, int slot) {
    return (strip * input.strip_slots + slot + own_lane() / 16 * 8 + own_lane() % 8) * kVectorBytes;
  }

  JAX_OPS_DEVICE void add_dy(const char* dy) {
    const SlimCorrelation& c = plan.correlation;
    const int pair = 4 * kSlimCorrelationTeams - 1 - warp;
    if (!c.sums.of[1].data || 2 * pair >= plan.inputs[0].strips) return;
    dy += offset_of(plan.inputs[0], 2 * pair + own_lane() / 8 % 2, 0);
    JAX_OPS_ROLLED
    for (int window = 0; window < plan.windows; window += kTileRows) {
      JAX_OPS_UNROLL
      for (int i = 0; i < kSteps; ++i) {
        uint32_t words[4];
        device::read_matrices<true>(dy + (window + i * kSlimStep) * kVectorBytes, words);
        device::add_rows<T>(biases, words);
      }
    }
  }

  JAX_OPS_DEVICE void prepare() {
    const SlimCorrelation& c = plan.correlation;
    const int strips = round_up(c.octets.divisor(), 2);
    JAX_OPS_UNROLL
    for (int k = 0; k < kJobs; ++k) {
      const Unit unit = unit_of(job_of(k), own_lane() / 8 % 2);
      offsets[k] = device::keep(
          offset_of(plan.inputs[1], unit.set * strips + unit.octet, c.slots[unit.tap]));
    }
  }

  // Where a window does not exist, dy is zero but x need not be finite, so that is masked.
  JAX_OPS_DEVICE void work(int turn) {
    const SlimCorrelation& c = plan.correlation;
    const int dy_slots = plan.inputs[0].strip_slots;
    const bool whole = device::from_lane(SlimRecord::of(plan, turn).has_windows, 0);
    const char* dy = strips_of(plan.inputs[0], turn) + c.first_slot * kVectorBytes;
    JAX_OPS_UNROLL
    for (int k = 0; k < kJobs; ++k) {
      if (job_of(k) >= c.jobs) break;
      const char* rows = strips_of(plan.inputs[1], turn) + offsets[k];
      const char* columns =
          dy + c.jobs_of_set.quotient(job_of(k)) * (N / kOctet) * dy_slots * kVectorBytes;
      JAX_OPS_ROLLED
      for (int window = 0; window < plan.windows; window += kTileRows) {
        uint32_t words[kSteps][1][4];
        JAX_OPS_UNROLL
        for (int i = 0; i < kSteps; ++i)
          device::read_matrices<true>(rows + (window + i * kSlimStep) * kVectorBytes, words[i][0]);
        if (!whole) {
          JAX_OPS_UNROLL
          for (int i = 0; i < kSteps; i += 2) {
            const Octet masks =
                Octet::load_shared(masks_of(plan, turn) + window + own_lane() % 4 * 16 + 4 * i);
            JAX_OPS_UNROLL
            for (int j = 0; j < 8; ++j) words[i + j / 4][0][j % 4] &= masks.words[j / 2];
          }
        }
        device::start_product<T, N, true>(sums[k], words, columns, dy_slots, window / kSlimStep);
        device::await_products<0>(sums[k]);
      }
    }
    add_dy(dy);
  }

  JAX_OPS_DEVICE void stage_gradients() const {
    const SlimCorrelation& c = plan.correlation;
    float* staged = shared_at<float>(c.staged_offset);
    const int pitch = c.staged_pitch, first = own_lane() % 4 * 2, outs = plan.sets * c.outs;
    JAX_OPS_UNROLL
    for (int i = 0; i < 2 * kJobs; ++i) {
      const int k = i / 2, half = i % 2;
      const Unit unit = unit_of(job_of(k), half);
      const int channel = unit.octet * kOctet + own_lane() / 4;
      if (job_of(k) >= c.jobs || !unit.exists || channel >= c.channels) continue;
      float* to = staged + (unit.set * c.outs + first) * pitch + channel * c.taps + unit.tap;
      JAX_OPS_UNROLL
      for (int j = 0; j < N / 4; ++j) {
        const int out = j / 2 * 8 + j % 2;
        if (first + out < c.outs) to[out * pitch] = sums[k][0][j / 2 * 4 + 2 * half + j % 2];
      }
    }
    JAX_OPS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int out = (4 * kSlimCorrelationTeams - 1 - warp) * 16 + 8 * half + own_lane() / 4;
      if (first == 0 && out < outs) staged[outs * pitch + out] = biases[2 * half];
    }
  }
};

}  // namespace jax_ops::dense
