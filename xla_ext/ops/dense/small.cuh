#pragma once

#include "device/activation.cuh"
#include "device/matrix.cuh"
#include "ops/dense/plan.h"
#include "ops/reduce/team.cuh"

namespace jax_ops::dense {

// An index of an Axis. Past the end, its position is one that no array has.
struct Entry {
  int outer, offset, position;

  JAX_OPS_DEVICE Entry() {}

  JAX_OPS_DEVICE Entry(const Axis& axis, int index) {
    const auto [quotient, inner] = axis.inner.divide(index);
    outer = quotient, offset = quotient * axis.outer_stride + inner * axis.inner_stride;
    position = index < axis.count ? inner * axis.step + axis.origin : INT32_MIN / 2;
  }
};

JAX_OPS_DEVICE int64_t origin_of(const Matrix& matrix, int group, int set) {
  return group * matrix.group_stride + set * matrix.set_stride + matrix.origin;
}

// A thread's share of kLines lines: one term of each panel, in every 16th line.
template <int kLines>
class Gatherer {
 public:
  JAX_OPS_DEVICE Gatherer(const Matrix& matrix, int group, int set, int first) : matrix_(matrix) {
    const unsigned me = device::thread_index(),
                   line = matrix.terms_adjacent ? me / kPanelTerms : me % 16;
    term_ = matrix.terms_adjacent ? me % kPanelTerms : me / 16;
    place_ = device::panel_offset(kLines, line, 4 * term_);
    JAX_OPS_UNROLL
    for (int i = 0; i < kLines / 16; ++i) {
      const Entry entry(matrix.lines, first + line + 16 * i);
      from_[i] = device::keep(static_cast<const float*>(matrix.data) +
                              origin_of(matrix, group, set) + entry.offset);
      positions_[i] = entry.position;
    }
  }

  JAX_OPS_DEVICE void copy(int first_term, char* panel) const {
    const Entry term(matrix_.terms, first_term + term_);
    JAX_OPS_UNROLL
    for (int i = 0; i < kLines / 16; ++i) {
      device::copy_async<4>(panel + place_ + 16 * i * device::kPanelLineBytes,
                            from_[i] + term.offset,
                            unsigned(positions_[i] + term.position) < unsigned(matrix_.length));
    }
  }

 private:
  const Matrix& matrix_;
  const float* from_[kLines / 16];
  int positions_[kLines / 16], term_, place_;
};

// A float32 product or correlation so small that its time is all latency. A block gathers both
// matrices of its tile, im2col and all, with every copy in flight at once. Its teams share out the
// panels, and no second kernel is needed.
template <int kShape>
struct Small {
  static constexpr int kThreads = kSmallThreads, kMinBlocks = 1, N = (kShape + 1) * kSmallColumns;
  static constexpr int kRowPanel = kTileRows * device::kPanelLineBytes,
                       kColumnPanel = N * device::kPanelLineBytes;
  static constexpr int kPitch = kTileRows + 4, kSharers = kThreads / N;

  SmallPlan plan;

  JAX_OPS_DEVICE void multiply(const char* rows, const char* columns, int panels,
                               float (&sums)[1][N / 2]) const {
    const int lane = device::thread_index() % kWarp,
              warp = device::from_lane(device::thread_index() / kWarp, 0);
    JAX_OPS_ROLLED
    for (int panel = warp / 4; panel < panels; panel += kMaxTeams) {
      uint32_t words[4][1][4];
      JAX_OPS_UNROLL
      for (int step = 0; step < 4; ++step) {
        const int place = device::panel_offset(kTileRows, warp % 4 * 16 + lane % 16,
                                               step * kStepBytes + lane / 16 * kVectorBytes);
        device::read_matrices<false>(rows + panel * kRowPanel + place, words[step][0]);
        JAX_OPS_UNROLL
        for (uint32_t& word : words[step][0]) word = device::round_tf32(word);
      }
      device::multiply<float, N, false>(sums, words, columns + panel * kColumnPanel, N, 0);
    }
  }

  // Thread t adds up every kSharers-th vector of column t % N.
  JAX_OPS_DEVICE float sum_column(const char* columns, int panels) const {
    float total = 0;
    JAX_OPS_ROLLED
    for (int i = device::thread_index() / N; i < panels * kPanelTerms / 4; i += kSharers) {
      const auto four = Pack<float, 4>::load_shared(reinterpret_cast<const float*>(
          columns + device::panel_offset(N, device::thread_index() % N, i * kVectorBytes)));
      total += (four[0] + four[1]) + (four[2] + four[3]);
    }
    return total;
  }

  JAX_OPS_DEVICE void store(const float* staged, int group, int set, int first_row,
                            int first_column) const {
    const Matrix& results = plan.results;
    const int64_t origin = origin_of(results, group, set);
    JAX_OPS_ROLLED
    for (unsigned i = device::thread_index(); i < kTileRows * N; i += kThreads) {
      const int r = results.terms_adjacent ? i / N : i % kTileRows,
                n = results.terms_adjacent ? i % N : i / kTileRows;
      const Entry row(results.lines, first_row + r), column(results.terms, first_column + n);
      if (unsigned(row.position + column.position) >= unsigned(results.length)) continue;
      float value =
          plan.bias.data
              ? load_as<float>(plan.bias.data, plan.bias.type,
                               group * plan.bias.group_stride + (set * plan.outs + column.outer))
              : 0;
      JAX_OPS_UNROLL
      for (int team = 0; team < kMaxTeams; ++team) value += staged[(team * N + n) * kPitch + r];
      const int64_t offset = origin + (row.offset + column.offset);
      if (!JAX_OPS_LIKELY(plan.activation.kind == Activation::kNone)) {
        if (plan.before) store_value(static_cast<float*>(plan.before) + offset, value);
        activate<1>(plan.activation, &value);
      }
      store_as(results.data, plan.type, offset, value);
    }
  }

  JAX_OPS_DEVICE void operator()() const {
    const auto [row_tiles_before, column_tile] = plan.column_tiles.divide(device::block_index());
    const auto [sets_before, row_tile] = plan.row_tiles.divide(row_tiles_before);
    const auto [group, set] = plan.sets.divide(sets_before);
    const Gatherer<kTileRows> rows(plan.rows, group, set, row_tile * kTileRows);
    const Gatherer<N> columns(plan.columns, group, set, column_tile * N);
    char *row_panels = device::shared<char>(),
         *column_panels = row_panels + plan.panels * kRowPanel;
    const bool sums_columns = plan.column_sums.data && row_tile == 0;

    float sums[1][N / 2] = {}, column_sum = 0;
    JAX_OPS_ROLLED
    for (int first = 0; first < plan.rows.terms.count; first += plan.panels * kPanelTerms) {
      const int panels =
          least(plan.panels, (plan.rows.terms.count - first + kPanelTerms - 1) / kPanelTerms);
      JAX_OPS_ROLLED
      for (int panel = 0; panel < panels; ++panel) {
        rows.copy(first + panel * kPanelTerms, row_panels + panel * kRowPanel);
        columns.copy(first + panel * kPanelTerms, column_panels + panel * kColumnPanel);
      }
      device::commit_copies();
      device::await_copies(0);
      device::sync_block();
      multiply(row_panels, column_panels, panels, sums);
      if (sums_columns) column_sum += sum_column(column_panels, panels);
      device::sync_block();
    }

    const int me = device::thread_index(), lane = me % kWarp;
    float *staged = device::shared<float>(), *column_sums = staged + kMaxTeams * N * kPitch;
    float* mine =
        staged + (me / kTeamThreads * N + lane % 4 * 2) * kPitch + me / kWarp % 4 * 16 + lane / 4;
    JAX_OPS_UNROLL
    for (int i = 0; i < N / 2; ++i) mine[(i / 4 * 8 + i % 2) * kPitch + i / 2 % 2 * 8] = sums[0][i];
    column_sums[me] = column_sum;
    device::sync_block();
    store(staged, group, set, row_tile * kTileRows, column_tile * N);
    if (!sums_columns || me >= N || column_tile * N + me >= plan.outs) return;
    JAX_OPS_UNROLL
    for (int i = 1; i < kSharers; ++i) column_sum += column_sums[i * N + me];
    reduce::store_sum(plan.column_sums, 0, sets_before * plan.outs + column_tile * N + me,
                      column_sum);
  }
};

}  // namespace jax_ops::dense
