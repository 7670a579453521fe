#pragma once

#include "ops/conv/dense/common/rounding.cuh"
#include "ops/conv/dense/single_wave/plan.h"
#include "ops/conv/epilogue.cuh"
#include "ops/reduce/team.cuh"

namespace jax_ops::dense::single_wave {

// An index of an Axis. From `end` on, its position is one that no array has.
struct Entry {
  int outer, offset, position;

  JAX_OPS_DEVICE Entry(const Axis& axis, int index, int end) {
    const auto [quotient, inner] = axis.inner.divide(index);
    outer = quotient, offset = quotient * axis.outer_stride + inner * axis.inner_stride;
    position = index < end ? inner * axis.step + axis.origin : INT32_MIN / 2;
  }
};

JAX_OPS_DEVICE int64_t origin_of(const Matrix& matrix, int instance, int group) {
  return instance * matrix.instance_stride + group * matrix.group_stride + matrix.origin;
}

// Starts to copy `lines` lines from `first_line` on, and `count` panels of their
// terms from `first_term` on. A thread has every 16th line, and of those every 32nd term or vector.
//
// The kernel's time is that of its instructions, so whatever the loop needs is made opaque: the
// compiler would work it out again for each copy.
template <int kLines>
JAX_OPS_DEVICE void gather(const Matrix& matrix, const float* data, int first_line, int lines,
                           int first_term, int count, char* panels) {
  constexpr int kOwn = kLines / 16;
  constexpr int kLift = 1 << 30;  // an offset that is never negative takes one instruction to add
  const unsigned me = device::thread_index();
  const bool along = matrix.terms_adjacent || matrix.has_vectors;
  const int line = along ? me / kPanelTerms : me % 16;
  const int term = (along ? me % kPanelTerms : me / 16) * (matrix.has_vectors ? 4 : 1);
  const float* starts[kOwn];
  int positions[kOwn];
  JAX_OPS_UNROLL
  for (int i = 0; i < kOwn; ++i) {
    const Entry own(matrix.lines, first_line + line + 16 * i, first_line + lines);
    starts[i] = device::keep(data + (own.offset - kLift));
    positions[i] = device::keep(own.position);
  }
  const int end = first_term + count * kPanelTerms;
  char* to = device::keep(panels + device::panel_offset(kLines, line, 4 * term));
  const auto run = [&]<int kTerms>(std::integral_constant<int, kTerms>) {
    JAX_OPS_ROLLED
    for (int index = first_term + term; index < end; index += kTerms * kPanelTerms) {
      const Entry at(matrix.terms, index, matrix.terms.count);
      JAX_OPS_UNROLL
      for (int i = 0; i < kOwn; ++i) {
        device::cp_async_if<4 * kTerms>(
            i == 0 || 16 * i < lines, to + 16 * i * device::kPanelLineBytes,
            starts[i] + uint32_t(at.offset + kLift),
            unsigned(positions[i] + at.position) < unsigned(matrix.length));
      }
      to += kTerms * kLines * device::kPanelLineBytes;
    }
  };
  matrix.has_vectors ? run(std::integral_constant<int, 4>{})
                     : run(std::integral_constant<int, 1>{});
}

// Float32 tasks so small that their time is all latency. A block gathers both matrices of its tile,
// im2col and all, with every copy in flight at once. Its warpgroups share out the panels, and no
// second kernel is needed.
template <int kShape, int kTasks>
struct Kernel {
  static constexpr int kThreads = kBlockThreads, kMinBlocks = 1, N = (kShape + 1) * kColumnStep;
  static constexpr int kRowPanel = kTileRows * device::kPanelLineBytes,
                       kColumnPanel = N * device::kPanelLineBytes;

  Task tasks[kTasks];

  // The results that a thread stores: those of two rows in every 16th column.
  struct Share {
    int staged;          // where the first lies among a warpgroup's sums
    int offsets[N / 8];  // negative if the result does not exist
    float biases[2];
  };

  static JAX_OPS_DEVICE void multiply(const char* rows, const char* columns, int panels,
                                      float (&sums)[1][N / 2]) {
    const unsigned me = device::thread_index(), lane = me % kWarp,
                   warp = device::from_lane(me / kWarp, 0);
    JAX_OPS_ROLLED
    for (int panel = warp / 4; panel < panels; panel += kMaxWarpgroups) {
      uint32_t words[4][1][4];
      JAX_OPS_UNROLL
      for (int step = 0; step < 4; ++step) {
        const int place = device::panel_offset(kTileRows, warp % 4 * 16 + lane % 16,
                                               step * kStepBytes + lane / 16 * kVectorBytes);
        device::ldmatrix<false>(rows + panel * kRowPanel + place, words[step][0]);
        JAX_OPS_UNROLL
        for (uint32_t& word : words[step][0]) word = device::round_tf32(word);
      }
      device::multiply<float, N, false>(sums, words, columns + panel * kColumnPanel, N, 0);
    }
  }

  // Each warpgroup rounds the panels that it multiplies. Eight lanes share the sums of every 16th
  // column.
  static JAX_OPS_DEVICE void round_panels(char* columns, int panels, float (&totals)[N / 16]) {
    constexpr int kStep = 4 * kWarpgroupThreads;
    const unsigned me = device::thread_index();
    JAX_OPS_ROLLED
    for (int panel = me / kWarpgroupThreads; panel < panels; panel += kMaxWarpgroups) {
      float* at = reinterpret_cast<float*>(columns + panel * kColumnPanel) + 4 * me % kStep;
      Pack<float, 4> fours[N / 16];
      JAX_OPS_UNROLL
      for (int i = 0; i < N / 16; ++i) fours[i] = Pack<float, 4>::load_shared(at + i * kStep);
      JAX_OPS_UNROLL
      for (int i = 0; i < N / 16; ++i)
        totals[i] += round_vector(fours[i]), fours[i].store_shared(at + i * kStep);
    }
  }

  static JAX_OPS_DEVICE Share share_of(const Task& task, int instance, int group, int first_row,
                                       int rows, int first_column) {
    const Matrix& results = task.results;
    const unsigned me = device::thread_index();
    const int row = results.terms_adjacent ? me / 16 : me % 32,
              column = results.terms_adjacent ? me % 16 : me / 32;
    Share share{device::keep(column * kPitch + row)};
    JAX_OPS_UNROLL
    for (int i = 0; i < N / 8; ++i) {
      const Entry down(results.lines, first_row + row + i % 2 * 32, first_row + rows);
      const Entry across(results.terms, first_column + column + i / 2 * 16, results.terms.count);
      const bool exists = unsigned(down.position + across.position) < unsigned(results.length);
      share.offsets[i] = device::keep(exists ? down.offset + across.offset : -1);
      if (i < 2 && row + 32 * i < rows)
        share.biases[i] = load_bias<float>(task.epilogue, instance, group * task.outs + down.outer);
    }
    return share;
  }

  static JAX_OPS_DEVICE void store(const Task& task, const Share& share, const float* staged,
                                   int64_t origin) {
    float values[N / 8];
    JAX_OPS_UNROLL
    for (int i = 0; i < N / 8; ++i) {
      values[i] = share.biases[i % 2];
      JAX_OPS_UNROLL
      for (int warpgroup = 0; warpgroup < kMaxWarpgroups; ++warpgroup)
        values[i] += staged[share.staged + (warpgroup * N + i / 2 * 16) * kPitch + i % 2 * 32];
    }
    const auto as = [&]<typename T>(T) {
      return from_registers<T, 1>([&](T* array, auto visit) {
        array = device::keep(array + origin);
        JAX_OPS_UNROLL
        for (int i = 0; i < N / 8; ++i)
          visit(i, share.offsets[i] >= 0, array + uint32_t(share.offsets[i]));
      });
    };
    void* data = task.results.data;
    if (JAX_OPS_LIKELY(task.type == Type::kF32))
      return finish<N / 8>(task.epilogue, values, as(float{}), data, task.preactivation);
    task.type == Type::kF16 ? as(f16{})(data, values) : as(bf16{})(data, values);  // a dweight
  }

  JAX_OPS_DEVICE void operator()() const {
    const bool second = kTasks > 1 && device::block_index() >= tasks[0].blocks;
    const Task& task = tasks[second];
    const auto [row_tiles_before, column_tile] =
        task.column_tiles.divide(device::block_index() - (second ? tasks[0].blocks : 0));
    const auto [groups_before, row_tile] = task.row_tiles.divide(row_tiles_before);
    const auto [instance, group] = task.groups.divide(groups_before);
    const int first_row = row_tile * task.tile_rows, first_column = column_tile * N;
    const int rows = least(task.tile_rows, task.rows.lines.count - first_row),
              columns = least(N + 0, task.columns.lines.count - first_column);
    char *row_panels = device::shared<char>(),
         *column_panels = row_panels + task.panels * kRowPanel;
    const bool sums_columns = task.column_sums.data && row_tile == 0;

    const auto start = [&](int first) {
      const int panels =
          least(task.panels, (task.rows.terms.count - first + kPanelTerms - 1) / kPanelTerms);
      const auto data = [&](const Matrix& matrix) {
        return static_cast<const float*>(matrix.data) + origin_of(matrix, instance, group);
      };
      gather<N>(task.columns, data(task.columns), first_column, columns, first, panels,
                column_panels);
      device::cp_async_commit();
      gather<kTileRows>(task.rows, data(task.rows), first_row, rows, first, panels, row_panels);
      device::cp_async_commit();
      return panels;
    };

    int panels = start(0);
    // This costs nothing while the first copies travel.
    const Share share = share_of(task, instance, group, first_row, rows, first_column);
    float sums[1][N / 2] = {}, totals[N / 16] = {};
    JAX_OPS_ROLLED
    for (int done = 0;; panels = start(done)) {
      // The columns are rounded while the rows travel.
      device::cp_async_wait(1);
      device::sync_block();
      round_panels(column_panels, panels, totals);
      device::cp_async_wait(0);
      device::sync_block();
      multiply(row_panels, column_panels, panels, sums);
      device::sync_block();
      if (JAX_OPS_LIKELY((done += panels * kPanelTerms) >= task.rows.terms.count)) break;
    }

    const unsigned me = device::thread_index(), lane = me % kWarp;
    float *staged = device::shared<float>(), *column_sums = staged + kMaxWarpgroups * N * kPitch;
    float* mine = staged + (me / kWarpgroupThreads * N + lane % 4 * 2) * kPitch +
                  me / kWarp % 4 * 16 + lane / 4;
    JAX_OPS_UNROLL
    for (int i = 0; i < N / 2; ++i) mine[(i / 4 * 8 + i % 2) * kPitch + i / 2 % 2 * 8] = sums[0][i];
    JAX_OPS_UNROLL
    for (int i = 0; i < N / 16; ++i)
      column_sums[(16 * i + me / 8 % 16) * kSumsPitch + me / kWarpgroupThreads * 8 + me % 8] =
          totals[i];
    device::sync_block();
    store(task, share, staged, origin_of(task.results, instance, group));
    if (JAX_OPS_LIKELY(!sums_columns || int(me) >= columns)) return;
    float total = 0;
    JAX_OPS_UNROLL_BY_4
    for (int i = 0; i < kWarp; ++i) total += column_sums[me * kSumsPitch + i];
    reduce::store_sum(task.column_sums, 0, groups_before * task.outs + first_column + me, total);
  }
};

}  // namespace jax_ops::dense::single_wave
