#include <algorithm>

#include "ops/conv/dense/common/sizing.h"
#include "ops/conv/dense/single_wave/plan.h"
#include "ops/conv/rates.h"

namespace jax_ops::dense::single_wave {
namespace {

// In hundredths of the time that one element takes to gather: an element that travels in a vector,
// a column's share of one term's products, and the most that ever beats the other families.
constexpr int64_t kVectorCost = 45;
constexpr int64_t kColumnCost = 10;
constexpr int64_t kMostCost = 15000000;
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
          signal.instance_stride,
          channels * signal.channel_stride,
          origin * signal.position_stride,
          lines,
          terms,
          int(signal.length),
          terms_adjacent};
}

// Offsets within a group are counted in 32 bits.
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
  if (!aligned(m.instance_stride, m.group_stride, m.origin, lines.outer_stride,
               moves * lines.inner_stride))
    return false;
  if (terms.outer_stride == inner && (inner == 1 || (terms.inner_stride == 1 && terms.step == 0)))
    return aligned(terms.count);
  return terms.inner_stride == 1 && terms.step == 1 &&
         aligned(inner, terms.outer_stride, terms.origin + lines.origin, moves * lines.step,
                 m.length);
}

std::optional<Task> task_of(const Fprop& p) {
  if (!is_small(p, p.y, p.out_stride, p.out_offset) || p.weight.type != p.type ||
      p.at.group > kMaxCount || p.short_phases)
    return {};
  Task task{};
  task.rows = {const_cast<void*>(p.weight.data),
               p.weight.instance_stride,
               p.at.group,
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
  task.type = p.type, task.outs = p.outs;
  return task;
}

std::optional<Task> task_of(const Wgrad& c) {
  if (!is_small(c, c.dy, 1, 0)) return {};
  const int64_t weights = c.channels * c.taps;
  Task task{};
  task.rows = matrix_of(c.x, c.channels, -c.pad, taps_of(c), windows_of(c, c.x, c.stride, -c.pad),
                        !c.x.channels_last());
  task.columns = matrix_of(c.dy, c.outs, 0, axis_of(c.outs, 1, c.dy.channel_stride, 0),
                           windows_of(c, c.dy, 1, 0), !c.dy.channels_last());
  task.results = {c.sums.of[0].data,
                  c.groups * c.outs * weights,
                  c.outs * weights,
                  0,
                  axis_of(weights, 1, 1, 0),
                  axis_of(c.outs, 1, weights, 0),
                  1,
                  false};
  task.type = c.sums.of[0].type, task.outs = c.outs;
  return task;
}

// A block's rough time, in hundredths of that which one element takes to gather.
int64_t cost_of(const Task& task, int rows, int columns) {
  const auto each = [](const Matrix& m) { return m.has_vectors ? kVectorCost : 100; };
  const auto gathered = [&](const Matrix& m, int lines) {
    return (round_up(least(lines, m.lines.count), kColumnStep) + kTermLines) * each(m);
  };
  return task.rows.terms.count *
         (gathered(task.rows, rows) + gathered(task.columns, columns) + columns * kColumnCost);
}

double blocks_of(const Task& task, int64_t groups, int rows, int columns) {
  return 1.0 * groups * ceil_div(task.rows.lines.count, rows) *
         ceil_div(task.columns.lines.count, columns);
}

// Begins with whole tiles, and takes rows from the slower task's for as long as no multiprocessor
// gets two blocks. Returns that task's cost.
std::optional<int64_t> share_out(std::vector<Task>& tasks, int64_t groups, int columns, Gpu gpu) {
  const auto fit = [&] {
    double blocks = 0;
    for (const Task& task : tasks) blocks += blocks_of(task, groups, task.tile_rows, columns);
    return blocks <= gpu.multiprocessors;
  };
  const auto cost = [&](const Task& task) { return cost_of(task, task.tile_rows, columns); };
  for (Task& task : tasks) task.tile_rows = kTileRows;
  if (!fit()) return {};
  for (;;) {
    Task& slower = *std::ranges::max_element(tasks, {}, cost);
    slower.tile_rows -= kColumnStep;
    if (slower.tile_rows > 0 && fit()) continue;
    slower.tile_rows += kColumnStep;
    return cost(slower);
  }
}

void plan_grid(Plan& plan, const Windows& w, Gpu gpu) {
  const int columns = (plan.shape + 1) * kColumnStep;
  const int panel = (kTileRows + columns) * device::kPanelLineBytes;
  plan.grid.shared_bytes = columns * (kMaxWarpgroups * kPitch + kSumsPitch) * sizeof(float);
  for (Task& task : plan.tasks) {
    task.blocks = blocks_of(task, w.instances * w.groups, task.tile_rows, columns);
    task.panels = balanced(ceil_div(task.rows.terms.count, kPanelTerms), gpu.shared_bytes / panel);
    task.row_tiles = SmallDivider(ceil_div(task.rows.lines.count, task.tile_rows));
    task.column_tiles = SmallDivider(ceil_div(task.columns.lines.count, columns));
    task.groups = SmallDivider(w.groups);
    plan.grid.blocks += task.blocks;
    plan.grid.shared_bytes = most(plan.grid.shared_bytes, task.panels * panel);
  }
}

}  // namespace

void Family::candidates(const Problem& problem, Emit<Plan> emit) {
  std::vector<Task> tasks;
  const auto add = [&](std::optional<Task> task) {
    if (!task) return false;
    for (Matrix* m : {&task->rows, &task->columns}) m->has_vectors = has_vectors(*m);
    tasks.push_back(*task);
    return true;
  };
  if (problem.pass == Pass::kDgrad) return;
  if (problem.pass == Pass::kFprop && !add(task_of(problem.fprop))) return;
  if (problem.pass == Pass::kBackward) {
    const std::vector<Fprop> phases = dgrad_phases(problem.fprop);
    if (phases.size() != 1 || !add(task_of(phases[0]))) return;
  }
  if (problem.pass != Pass::kFprop && !add(task_of(problem.wgrad))) return;
  const Windows& w = problem.fprop;
  for (int shape = 0; shape < kWidths; ++shape) {
    const auto cost =
        share_out(tasks, w.instances * w.groups, (shape + 1) * kColumnStep, problem.gpu);
    if (!cost || *cost >= kMostCost) continue;
    Plan plan{{0, kBlockThreads}, shape, tasks, *cost, problem.pass};
    plan_grid(plan, w, problem.gpu);
    emit(plan);
  }
}

Traits Family::traits(const Plan& plan) { return {"", {{{"tile", plan.shape}}}}; }

Work Family::work(const Problem& problem, const Plan& plan, const Rates& k) {
  const int columns = (plan.shape + 1) * kColumnStep,
            terms = most(plan.tasks.front().rows.terms.count, plan.tasks.back().rows.terms.count);
  return {(plan.pass == Pass::kFprop   ? k.fprop
           : plan.pass == Pass::kWgrad ? k.wgrad
                                       : k.backward) +
          k.cost * plan.cost + (k.column + k.epilogue.of(problem.fprop)) * columns +
          terms * (k.term + k.rounded * columns)};
}

}  // namespace jax_ops::dense::single_wave
