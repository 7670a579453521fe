#include <algorithm>

#include "ops/dense/sizing.h"

namespace jax_ops::dense {
namespace {

// In hundredths of the time that one element takes to gather: an element that travels in a vector,
// a column's share of one term's products, and the most that ever beats the tiled kernels.
constexpr int64_t kVectorCost = 45;
constexpr int64_t kColumnCost = 10;
constexpr int64_t kMostCost = 15000000;
constexpr double kLeastCycles = 4800, kCyclesOfCost = 0.0025;
// Finding a term costs as much as gathering it for this many lines.
constexpr int64_t kTermLines = 12;

Axis axis_of(int64_t outer, int64_t inner, int64_t outer_stride, int64_t inner_stride,
             int64_t step = 0, int64_t origin = 0) {
  return {SmallDivider(inner), int(outer * inner), int(outer_stride),
          int(inner_stride),   int(step),          int(origin)};
}

Axis windows_of(const Windows& w, const Signal& signal, int64_t step, int64_t origin) {
  return axis_of(w.batch, w.count, signal.batch_stride, step * signal.position_stride, step,
                 origin);
}

Axis taps_of(const Windows& w) {
  return axis_of(w.channels, w.taps, w.x.channel_stride, w.dilation * w.x.position_stride,
                 w.dilation);
}

Matrix matrix_of(const Signal& signal, int64_t channels, int64_t origin, Axis lines, Axis terms,
                 bool terms_adjacent) {
  return {signal.data,
          signal.group_stride,
          channels * signal.channel_stride,
          origin * signal.position_stride,
          lines,
          terms,
          int(signal.length),
          terms_adjacent};
}

// Offsets within a set are counted in 32 bits.
bool is_small(const Windows& w, const Signal& other, int64_t step, int64_t origin) {
  const auto reaches = [&](const Signal& signal, double positions) {
    return 1.0 * w.batch * signal.batch_stride + positions * signal.position_stride <= kMaxCount;
  };
  return suits_tensor_cores(w) && w.type == Type::kF32 && w.batch * w.count <= kMaxCount &&
         reaches(w.x, 1.0 * w.count * w.stride + w.taps * w.dilation + std::abs(w.pad)) &&
         reaches(other, 1.0 * w.count * step + std::abs(origin));
}

bool has_vectors(const Matrix& m) {
  const Axis &lines = m.lines, &terms = m.terms;
  const auto aligned = [](auto... counts) { return ((counts % 4 == 0) && ...); };
  const int inner = terms.inner.divisor(), moves = lines.inner.divisor() > 1;
  if (!aligned(m.group_stride, m.set_stride, m.origin, lines.outer_stride,
               moves * lines.inner_stride))
    return false;
  if (terms.outer_stride == inner && (inner == 1 || (terms.inner_stride == 1 && terms.step == 0)))
    return aligned(terms.count);
  return terms.inner_stride == 1 && terms.step == 1 &&
         aligned(inner, terms.outer_stride, terms.origin + lines.origin, moves * lines.step,
                 m.length);
}

std::optional<SmallTask> task_of(const Product& p) {
  if (!is_small(p, p.y, p.out_stride, p.out_offset) || p.weight.type != p.type ||
      p.at.set > kMaxCount)
    return {};
  SmallTask task{};
  task.rows = {const_cast<void*>(p.weight.data),
               p.weight.group_stride,
               p.at.set,
               p.at.origin,
               axis_of(p.outs, p.phases, p.at.out, 1),
               axis_of(p.channels, p.taps, p.at.channel, p.at.tap),
               1,
               p.at.channel < p.at.out};
  task.columns = matrix_of(p.x, p.channels, -p.pad, windows_of(p, p.x, p.stride, -p.pad),
                           taps_of(p), p.x.channels_last());
  task.results = matrix_of(p.y, p.outs, p.out_offset,
                           axis_of(p.outs, p.phases, p.y.channel_stride, p.y.position_stride, 1),
                           windows_of(p, p.y, p.out_stride, p.out_offset), !p.y.channels_last());
  task.type = p.type, task.bias = p.bias, task.outs = p.outs;
  task.before = p.before, task.activation = p.activation;
  return task;
}

std::optional<SmallTask> task_of(const Correlation& c) {
  if (!is_small(c, c.dy, 1, 0)) return {};
  const int64_t weights = c.channels * c.taps;
  SmallTask task{};
  task.rows = matrix_of(c.x, c.channels, -c.pad, taps_of(c), windows_of(c, c.x, c.stride, -c.pad),
                        !c.x.channels_last());
  task.columns = matrix_of(c.dy, c.outs, 0, axis_of(c.outs, 1, c.dy.channel_stride, 0),
                           windows_of(c, c.dy, 1, 0), !c.dy.channels_last());
  task.results = {c.sums.of[0].data,
                  c.sets * c.outs * weights,
                  c.outs * weights,
                  0,
                  axis_of(weights, 1, 1, 0),
                  axis_of(c.outs, 1, weights, 0),
                  1,
                  false};
  task.type = c.sums.of[0].type, task.outs = c.outs, task.column_sums = c.sums.of[1];
  return task;
}

// A block's rough time, in hundredths of that which one element takes to gather.
int64_t cost_of(const SmallTask& task, int rows, int columns) {
  const auto each = [](const Matrix& m) { return m.has_vectors ? kVectorCost : 100; };
  const auto gathered = [&](const Matrix& m, int lines) {
    return (round_up(least(lines, m.lines.count), kSmallColumns) + kTermLines) * each(m);
  };
  return task.rows.terms.count *
         (gathered(task.rows, rows) + gathered(task.columns, columns) + columns * kColumnCost);
}

double blocks_of(const SmallTask& task, int64_t sets, int rows, int columns) {
  return 1.0 * sets * ceil_div(task.rows.lines.count, rows) *
         ceil_div(task.columns.lines.count, columns);
}

// Begins with whole tiles, and takes rows from the slower task's for as long as no multiprocessor
// gets two blocks. Returns that task's cost.
std::optional<int64_t> share_out(std::vector<SmallTask>& tasks, int64_t sets, int columns) {
  const auto fit = [&] {
    double blocks = 0;
    for (const SmallTask& task : tasks) blocks += blocks_of(task, sets, task.tile_rows, columns);
    return blocks <= kNominalMultiprocessors;
  };
  const auto cost = [&](const SmallTask& task) { return cost_of(task, task.tile_rows, columns); };
  for (SmallTask& task : tasks) task.tile_rows = kTileRows;
  if (!fit()) return {};
  for (;;) {
    SmallTask& slower = *std::ranges::max_element(tasks, {}, cost);
    slower.tile_rows -= kSmallColumns;
    if (slower.tile_rows > 0 && fit()) continue;
    slower.tile_rows += kSmallColumns;
    return cost(slower);
  }
}

}  // namespace

std::optional<SmallPlan> plan_small(const Product* p, const Correlation* c, int shared_bytes) {
  std::vector<SmallTask> tasks;
  const auto add = [&](std::optional<SmallTask> task) {
    if (!task) return false;
    for (Matrix* m : {&task->rows, &task->columns}) m->has_vectors = has_vectors(*m);
    tasks.push_back(*task);
    return true;
  };
  if ((p && !add(task_of(*p))) || (c && !add(task_of(*c)))) return {};
  const Windows& w = p ? static_cast<const Windows&>(*p) : *c;

  SmallPlan plan{{0, kSmallThreads}};
  int64_t lowest = kMostCost;
  for (int shape = 0; shape < kSmallShapes; ++shape) {
    const auto cost = share_out(tasks, w.groups * w.sets, (shape + 1) * kSmallColumns);
    if (cost && *cost < lowest) lowest = *cost, plan.shape = shape, plan.tasks = tasks;
  }
  if (plan.tasks.empty()) return {};
  plan.cycles = kLeastCycles + kCyclesOfCost * lowest;

  const int columns = (plan.shape + 1) * kSmallColumns;
  const int panel = (kTileRows + columns) * device::kPanelLineBytes;
  plan.grid.shared_bytes = (kMaxTeams * columns * (kTileRows + 4) + kSmallThreads) * sizeof(float);
  for (SmallTask& task : plan.tasks) {
    task.blocks = blocks_of(task, w.groups * w.sets, task.tile_rows, columns);
    task.panels = balanced(ceil_div(task.rows.terms.count, kPanelTerms), shared_bytes / panel);
    task.row_tiles = SmallDivider(ceil_div(task.rows.lines.count, task.tile_rows));
    task.column_tiles = SmallDivider(ceil_div(task.columns.lines.count, columns));
    task.sets = SmallDivider(w.sets);
    plan.grid.blocks += task.blocks;
    plan.grid.shared_bytes = most(plan.grid.shared_bytes, task.panels * panel);
  }
  return plan;
}

}  // namespace jax_ops::dense
