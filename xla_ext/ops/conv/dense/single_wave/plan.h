// TF32 layers so small that one wave of blocks takes a pass, or both gradients.
#pragma once

#include "ops/conv/dense/common/plan.h"

namespace jax_ops::dense::single_wave {

// Index i of an axis, as (outer, inner), lies at an offset, and at position inner * step + origin.
struct Axis {
  SmallDivider inner;
  int count, outer_stride, inner_stride, step, origin;
};

// An element lies at the sum of its axes' offsets, and exists if their positions add up to one
// in [0, length).
struct Matrix {
  void* data;
  int64_t instance_stride, group_stride, origin;
  Axis lines, terms;
  int length;
  bool terms_adjacent;  // in memory, rather than lines
  bool has_vectors;     // every four terms are an aligned vector, which exists whole or not at all
};

inline constexpr int kBlockThreads = kMaxWarpgroups * kWarpgroupThreads, kColumnStep = 16,
                     kWidths = 4;
// In the end, shared memory has a line for each warpgroup's sums of a column, and then one for the
// threads' shares of that column's own total.
inline constexpr int kPitch = kTileRows + 4, kSumsPitch = kWarp + 1;
inline constexpr int kPanelTerms = device::kPanelLineBytes / sizeof(float);

// Each result is a line of `rows` times a line of `columns`, and the results' terms are the
// columns. An fprop's rows are its weights, and a wgrad's columns are dy.
struct Task {
  int blocks, tile_rows, panels, outs;
  SmallDivider column_tiles, row_tiles, groups;
  Matrix rows, columns, results;
  Type type;  // of the results
  Epilogue epilogue;
  void* preactivation;
  reduce::Sums column_sums;
};

// One task, or two that share the multiprocessors.
struct Plan {
  device::Grid grid;
  int shape;
  std::vector<Task> tasks;
  int64_t cost;  // of the slowest block, in hundredths of the gathering of an element
  Pass pass;
};

struct Rates;

struct Family {
  static constexpr std::string_view kName = "single_wave";
  static constexpr Arch kArch = Arch::kSm90aToo;
  using Plan = single_wave::Plan;
  using Rates = single_wave::Rates;
  static void candidates(const Problem&, Emit<Plan>);
  static Traits traits(const Plan&);
  static Work work(const Problem&, const Plan&, const Rates&);
  static void launch(device::Stream, const Plan&, const Arguments&);
};

}  // namespace jax_ops::dense::single_wave
