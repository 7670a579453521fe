#include "ops/dense/sizing.h"

namespace jax_ops::dense {
namespace {

// Beyond this many elements for each block, the tiled kernels' wide copies make up for their start.
constexpr int64_t kMostGathered = 90000;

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

// Takes the narrowest tile that gives no multiprocessor two blocks.
std::optional<SmallPlan> tiled(SmallPlan plan, const Windows& w, int shared_bytes) {
  const int64_t row_tiles = ceil_div(plan.rows.lines.count, kTileRows),
                terms = plan.rows.terms.count;
  for (int columns = kSmallColumns; columns <= kSmallShapes * kSmallColumns;
       columns += kSmallColumns, ++plan.shape) {
    const int64_t column_tiles = ceil_div(plan.columns.lines.count, columns);
    if (1.0 * w.groups * w.sets * row_tiles * column_tiles > kNominalMultiprocessors) continue;
    if (terms * (kTileRows + columns) > kMostGathered) break;
    const int panel = (kTileRows + columns) * device::kPanelLineBytes;
    plan.panels = balanced(ceil_div(terms, kPanelTerms), shared_bytes / panel);
    plan.row_tiles = SmallDivider(row_tiles), plan.column_tiles = SmallDivider(column_tiles),
    plan.sets = SmallDivider(w.sets);
    const int sums = (kMaxTeams * columns * (kTileRows + 4) + kSmallThreads) * sizeof(float);
    plan.grid = {w.groups * w.sets * row_tiles * column_tiles, kSmallThreads,
                 most(plan.panels * panel, sums)};
    return plan;
  }
  return {};
}

}  // namespace

std::optional<SmallPlan> plan_small(const Product& p, int shared_bytes) {
  if (!is_small(p, p.y, p.out_stride, p.out_offset) || p.weight.type != p.type ||
      p.at.set > kMaxCount)
    return {};
  SmallPlan plan{};
  plan.rows = matrix_of(p.x, p.channels, -p.pad, windows_of(p, p.x, p.stride, -p.pad), taps_of(p),
                        p.x.channels_last());
  plan.columns = {const_cast<void*>(p.weight.data),
                  p.weight.group_stride,
                  p.at.set,
                  p.at.origin,
                  axis_of(p.outs, p.phases, p.at.out, 1),
                  axis_of(p.channels, p.taps, p.at.channel, p.at.tap),
                  1,
                  p.at.channel < p.at.out};
  plan.results = matrix_of(
      p.y, p.outs, p.out_offset, windows_of(p, p.y, p.out_stride, p.out_offset),
      axis_of(p.outs, p.phases, p.y.channel_stride, p.y.position_stride, 1), p.y.channels_last());
  plan.type = p.type, plan.bias = p.bias, plan.outs = p.outs, plan.before = p.before,
  plan.activation = p.activation;
  return tiled(plan, p, shared_bytes);
}

std::optional<SmallPlan> plan_small(const Correlation& c, int shared_bytes) {
  if (!is_small(c, c.dy, 1, 0)) return {};
  const int64_t weights = c.channels * c.taps;
  SmallPlan plan{};
  plan.rows = matrix_of(c.x, c.channels, -c.pad, taps_of(c), windows_of(c, c.x, c.stride, -c.pad),
                        !c.x.channels_last());
  plan.columns = matrix_of(c.dy, c.outs, 0, axis_of(c.outs, 1, c.dy.channel_stride, 0),
                           windows_of(c, c.dy, 1, 0), !c.dy.channels_last());
  plan.results = {c.sums.of[0].data,
                  c.sets * c.outs * weights,
                  c.outs * weights,
                  0,
                  axis_of(weights, 1, 1, 0),
                  axis_of(c.outs, 1, weights, 0),
                  1,
                  false};
  plan.type = c.sums.of[0].type, plan.outs = c.outs, plan.column_sums = c.sums.of[1];
  return tiled(plan, c, shared_bytes);
}

}  // namespace jax_ops::dense
