// The warpgroups that sum the parameters' gradients.
#pragma once

#include "ops/conv/dense/sm90_resident_16bit/tile.cuh"

namespace jax_ops::dense::sm90_resident_16bit {

// A bit for each of the sixteen places of dy, out of 64 from `first` on, that meet the lane's words
// of x. Bits j and 16 + j are those of its j-th word, and are set if the place is no padding.
JAX_OPS_DEVICE uint32_t mask_of(const Runs& runs, Keys keys, int first) {
  uint32_t mask = 0;
  JAX_OPS_ROLLED
  for (int i = 0; i < 16; ++i) {
    const Place place(runs, first + i / 2 * 8 + own_lane() % 4 * 2 + i % 2);
    mask |= keys.has(place.key(runs)) << (i % 2 * 16 + i / 2);
  }
  return mask;
}

template <typename T, int N, bool kShares>
struct WgradWarpgroup {
  static constexpr int kJobs = most_jobs(N, kShares), kSteps = kTileRows / kStepChannels;

  const Plan& plan;
  int warp;  // among those of the wgrad
  float sums[kJobs][1][N / 2] = {};
  float biases[4] = {};  // of the warp's sixteen outs
  int rows[kJobs];       // where the lane's begin in the first strips of x
  int columns[kJobs];    // and those of dy
  int dy_offset = held(plan.inputs[0].strips_offset + plan.wgrad.first_slot * kVectorBytes);
  int slots = held(plan.inputs[0].strip_slots), jobs = held(plan.wgrad.jobs);
  int x_bytes = held(plan.inputs[1].strips_bytes), dy_bytes = held(plan.inputs[0].strips_bytes);
  int summed_strips = held(plan.wgrad.summed_strips);
  uint32_t words[kSteps][1][4] = {};
  int spare_jobs = 0;  // a bit for each in which the warp has no unit

  // One of the warp's two units of a job. Those past the last repeat it.
  struct Unit {
    int group, tap, octet;
    bool exists;
  };

  JAX_OPS_DEVICE int job_of(int k) const { return warp / 4 + k * kWgradConsumers; }

  JAX_OPS_DEVICE int shift_of(int k) const { return kShares ? plan.wgrad.shifts[job_of(k)] : 0; }

  JAX_OPS_DEVICE Unit unit_of(int job, int half) const {
    const WgradPlan& c = plan.wgrad;
    const auto [group, within] = c.jobs_of_group.divide(job);
    const int unit = within * 8 + warp % 4 * 2 + half;
    const auto [tap, octet] = c.octets.divide(least(unit, c.units - 1));
    return {group, tap, octet, unit < c.units};
  }

  // Where the lane's row of the four matrices of a step lies.
  static JAX_OPS_DEVICE int offset_of(int strip_slots, int strip, int slot) {
    return (strip * strip_slots + slot + own_lane() / 16 * 8 + own_lane() % 8) * kVectorBytes;
  }

  JAX_OPS_DEVICE void add_dy(int turn, int windows) {
    const int pair = 4 * kWgradConsumers - 1 - warp;
    if (2 * pair >= summed_strips) return;
    const char* dy = shared_at(dy_offset + (turn & 1) * dy_bytes +
                               offset_of(slots, 2 * pair + own_lane() / 8 % 2, 0));
    JAX_OPS_ROLLED
    for (int window = 0; window < windows; window += kTileRows) {
      JAX_OPS_UNROLL
      for (int i = 0; i < kSteps; ++i) {
        uint32_t four[4];
        device::ldmatrix<true>(dy + (window + i * kStepChannels) * kVectorBytes, four);
        device::add_rows<T>(biases, four);
      }
    }
  }

  JAX_OPS_DEVICE void prepare() {
    const WgradPlan& c = plan.wgrad;
    const Input& x = plan.inputs[1];
    const int strips = round_up(c.octets.divisor(), 2);
    JAX_OPS_UNROLL
    for (int k = 0; k < kJobs; ++k) {
      const Unit unit = unit_of(job_of(k), own_lane() / 8 % 2);
      spare_jobs |= !unit_of(job_of(k), 0).exists << k;
      const int shift = shift_of(k);
      rows[k] =
          device::keep(x.strips_offset + offset_of(x.strip_slots, unit.group * strips + unit.octet,
                                                   c.slots[unit.tap] + shift));
      columns[k] = held(dy_offset + (unit.group * (N / kOctet) * slots + shift) * kVectorBytes);
    }
    spare_jobs = held(spare_jobs);
  }

  // Where dy is padding, x must be finite or else masked. Returns whether the words are as read.
  template <bool kWhole>
  JAX_OPS_DEVICE bool read_rows(int k, int turn, int window) {
    const char* from = shared_at(rows[k] + (turn & 1) * x_bytes);
    JAX_OPS_UNROLL
    for (int i = 0; i < kSteps; ++i)
      device::ldmatrix<true>(from + (window + i * kStepChannels) * kVectorBytes, words[i][0]);
    if (kWhole || JAX_OPS_LIKELY(!device::any_lane(!device::are_finite<T>(words)))) return true;
    const WgradPlan& c = plan.wgrad;
    const uint32_t mask = mask_of(plan.inputs[0].runs, Record::of(plan, turn).inputs[0].keys,
                                  c.first_slot + shift_of(k) + window);
    JAX_OPS_UNROLL
    for (int j = 0; j < 2 * kSteps; ++j) {
      const uint32_t kept = (mask >> j & 0x10001) * 0xffff;
      words[j / 2][0][j % 2 * 2] &= kept, words[j / 2][0][j % 2 * 2 + 1] &= kept;
    }
    return false;
  }

  // Rows of ones make the sums of dy.
  JAX_OPS_DEVICE void fill_ones() {
    JAX_OPS_UNROLL
    for (int i = 0; i < 4 * kSteps; ++i) words[i / 4][0][i % 4] = device::round_pair<T>(1, 1);
  }

  JAX_OPS_DEVICE void start(int k, int turn, int window) {
    const char* dy = shared_at(columns[k] + (turn & 1) * dy_bytes);
    device::wgmma_async<T, N, true>(sums[k], words, dy, slots, window / kStepChannels);
  }

  template <bool kWhole>
  JAX_OPS_DEVICE void work_apart(int turn, int windows) {
    JAX_OPS_UNROLL
    for (int k = 0; k < kJobs; ++k) {
      if (job_of(k) >= jobs) break;
      const bool is_spare = spare_jobs >> k & 1;
      if (is_spare) fill_ones();
      JAX_OPS_ROLLED
      for (int window = 0; window < windows; window += kTileRows) {
        if (!is_spare) read_rows<kWhole>(k, turn, window);
        start(k, turn, window);
        device::wgmma_wait<0>(sums[k]);
      }
    }
  }

  // A job follows the one before at once, unless any warp of the warpgroup may need other words for
  // it. Only the last job can have spare warps, and it is no warpgroup's first.
  template <bool kWhole>
  JAX_OPS_DEVICE void work_together(int turn, int windows) {
    const auto await_all = [&] {
      JAX_OPS_UNROLL
      for (auto& of_job : sums) device::wgmma_wait<0>(of_job);
    };
    JAX_OPS_ROLLED
    for (int window = 0; window < windows; window += kTileRows) {
      bool has_rows = read_rows<kWhole>(0, turn, window);
      start(0, turn, window);
      JAX_OPS_UNROLL
      for (int k = 1; k < kJobs; ++k) {
        if (job_of(k) >= jobs) break;
        if (!kWhole || (job_of(k) + 1 == jobs && !summed_strips)) {
          await_all();
          if (spare_jobs >> k & 1) {
            fill_ones();
          } else if (!JAX_OPS_LIKELY(has_rows)) {
            has_rows = read_rows<kWhole>(k, turn, window);
          }
        }
        start(k, turn, window);
      }
      await_all();
    }
  }

  JAX_OPS_DEVICE void work(int turn) {
    const Record& tile = Record::of(plan, turn);
    const int windows = tile.row_tiles * kTileRows;
    if constexpr (kShares) {
      tile.is_whole ? work_together<true>(turn, windows) : work_together<false>(turn, windows);
    } else {
      tile.is_whole ? work_apart<true>(turn, windows) : work_apart<false>(turn, windows);
    }
    add_dy(turn, windows);
  }

  JAX_OPS_DEVICE void stage_gradients() const {
    const WgradPlan& c = plan.wgrad;
    float* staged = shared_at<float>(c.staged_offset);
    const int pitch = c.staged_pitch, first = own_lane() % 4 * 2, outs = plan.groups * c.outs;
    JAX_OPS_UNROLL
    for (int i = 0; i < 2 * kJobs; ++i) {
      const int k = i / 2, half = i % 2;
      const Unit unit = unit_of(job_of(k), half);
      const int channel = unit.octet * kOctet + own_lane() / 4;
      const bool is_bias = half == 0 && !unit.exists && warp % 4 == 3 && own_lane() < 4;
      if (job_of(k) >= c.jobs || !(is_bias || (unit.exists && channel < c.channels))) continue;
      const int step = is_bias ? 1 : pitch;
      float* to = staged + (unit.group * c.outs + first) * step +
                  (is_bias ? outs * pitch : channel * c.taps + unit.tap);
      JAX_OPS_UNROLL
      for (int j = 0; j < N / 4; ++j) {
        const int out = j / 2 * 8 + j % 2;
        if (first + out < c.outs) to[out * step] = sums[k][0][j / 2 * 4 + 2 * half + j % 2];
      }
    }
    JAX_OPS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int out = (4 * kWgradConsumers - 1 - warp) * 16 + 8 * half + own_lane() / 4;
      if (c.summed_strips && first == 0 && out < outs)
        staged[outs * pitch + out] = biases[2 * half];
    }
  }
};

}  // namespace jax_ops::dense::sm90_resident_16bit
