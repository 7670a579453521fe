#include "base/remembered.h"
#include "ops/dense/ring_sizing.h"

namespace jax_ops::dense {
namespace {

// dy as the windows of a layer with one tap.
Windows windows_of_dy(const Correlation& c) {
  Windows w = c;
  w.x = c.dy, w.channels = c.outs, w.stride = 1;
  return w;
}

// Settles the grid and shared memory of a plan whose tiles are settled.
bool plan_memory(RingCorrelationPlan& plan, int64_t tiles, Crew crew, int64_t max_parts,
                 int shared_bytes) {
  const int cluster = plan.grid.cluster;
  // Loaders that lend registers must wait for their teams, as Ring::divide explains, so each block
  // then has more stages than its ring holds.
  const bool is_wide = kRingShapes[plan.shape].is_wide();
  const int fewest = is_wide ? 3 : 1;
  if (cluster * fewest > plan.stages || tiles * cluster > kMaxCount) return false;
  const int64_t at_once = clusters_at_once(cluster, crew.blocks),
                turns = plan.stages / (cluster * fewest);
  if (cluster > 1 && tiles > 4 * at_once) return false;
  plan.parts = clamped(at_once / tiles, 1, least(max_parts, turns));
  plan.parts = ceil_div(plan.stages, ceil_div(plan.stages, plan.parts * cluster) * cluster);
  plan.blocks = plan.parts * cluster, plan.grid.blocks = tiles * plan.blocks;
  const int each = plan.x.bytes + plan.dy.bytes, own = ceil_div(plan.stages, plan.blocks);
  const int lines = ceil_div(8 * plan.x.strips.divisor() * plan.taps, kWarp),
            outs = least(kRingShapes[plan.shape].columns, plan.outs);
  plan.slice_columns =
      round_up(ceil_div(outs, most(plan.grid.threads / kWarp * cluster / lines, 1)), 8);
  plan.slices = SmallDivider(ceil_div(outs, plan.slice_columns));
  const int sums_bytes = kRingShapes[plan.shape].columns * plan.column_pitch * sizeof(float);
  plan.depth = least(least<int>(crew.memory(shared_bytes) / each,
                                plan.x.piece_bytes && plan.dy.piece_bytes ? kMaxRingDepth : 4),
                     own);
  if (is_wide) plan.depth = least(plan.depth, plan.stages / plan.blocks - 1);
  plan.arrivals_offset = most(plan.depth * each, sums_bytes);
  plan.grid.shared_bytes = plan.arrivals_offset + kRingArrivalsBytes;
  return plan.depth >= least(own, 2) && sums_bytes <= crew.memory(shared_bytes);
}

template <typename Take>
void each_plan(const Correlation& c, int64_t max_parts, int shared_bytes, Take take) {
  const int64_t all_strips = ceil_div(c.channels, 8);
  for (int shape = 0; shape < int{std::size(kRingShapes)}; ++shape) {
    const int columns = kRingShapes[shape].columns;
    if (!suits_columns(columns, c.outs)) continue;
    for (const Crew crew : kCrews) {
      const int terms = 8 * crew.teams * kRingShapes[shape].tiles;
      if (!crew.suits(kRingShapes[shape])) continue;
      for (const int taps : even_cuts(c.taps, terms)) {
        const int strips = balanced(all_strips, terms / taps);
        if (strips * taps <= terms - 8 * kRingShapes[shape].tiles) continue;  // a team would idle
        for (const int windows : {32, 64, 128, 256, 512}) {
          RingCorrelationPlan plan{};
          plan_ring(plan, c, shape, crew, 1, taps);
          const auto x = plan_slots(c, strips, taps, windows, INT32_MAX, true),
                     dy = plan_slots(windows_of_dy(c), columns / 8, 1, windows, 0, false);
          if (!x || !dy) break;
          // The teams count bytes from the first line of all, in 32 bits.
          if ((c.batch + 16) * (c.count + x->halo) * x->line_bytes > INT32_MAX) break;
          plan.x = *x, plan.dy = *dy, plan.stage_windows = windows,
          plan.stages = ceil_div(plan.windows, windows);
          plan.channel_tiles = SmallDivider(ceil_div(all_strips, strips)),
          plan.column_tiles = SmallDivider(ceil_div(c.outs, columns));
          plan.copies = x->piece_bytes || dy->piece_bytes;
          plan.gathers = !x->piece_bytes || !dy->piece_bytes;
          plan.tile_taps = SmallDivider(taps), plan.groups = SmallDivider(c.groups);
          plan.column_pitch = round_up(8 * strips * taps - 3, 16) + 4;
          const int64_t tiles = c.groups * c.sets * plan.column_tiles.divisor() *
                                plan.channel_tiles.divisor() * plan.tap_tiles.divisor();
          for (const int cluster : {1, 2, 4, 8}) {
            plan.grid.cluster = cluster, plan.cluster = SmallDivider(cluster);
            if (plan_memory(plan, tiles, crew, max_parts, shared_bytes)) take(plan);
            if (plan.parts > 1 && cluster >= 4 && plan_memory(plan, tiles, crew, 1, shared_bytes))
              take(plan);
          }
        }
      }
    }
  }
}

std::optional<RingCorrelationPlan> fastest(const Correlation& c, int64_t max_parts,
                                           int shared_bytes) {
  std::optional<RingCorrelationPlan> best;
  each_plan(c, max_parts, shared_bytes, [&](RingCorrelationPlan& plan) {
    plan.cycles = cycles_of(plan);
    if (!best || plan.cycles < best->cycles) best = plan;
  });
  return best;
}

}  // namespace

std::optional<RingCorrelationPlan> plan_ring(const Correlation& c, int64_t max_parts,
                                             int shared_bytes) {
  if (c.element_bytes != 2 || !suits_rings(c, c.dy) || c.groups > kMaxCount) return {};
  return remembered<fastest>(without_arrays(c), max_parts, shared_bytes);
}

}  // namespace jax_ops::dense
