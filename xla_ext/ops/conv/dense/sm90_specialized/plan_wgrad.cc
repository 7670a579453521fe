#include "ops/conv/dense/sm90_specialized/sizing.h"

namespace jax_ops::dense::sm90_specialized {
namespace {

// dy as the windows of a layer with one tap.
Windows windows_of_dy(const Wgrad& c) {
  Windows w = c;
  w.x = c.dy, w.channels = c.outs, w.stride = 1;
  return w;
}

// Settles the grid and shared memory of a plan whose tiles are settled.
bool plan_memory(WgradPlan& plan, int64_t tiles, Crew crew, int64_t max_splits, int shared_bytes) {
  const int cluster = plan.grid.cluster;
  // Producers that lend registers must wait for their consumers, as Ring::divide explains, so each
  // block then has more stages than its ring holds.
  const bool is_wide = kTileShapes[plan.shape].is_wide();
  const int fewest = is_wide ? 3 : 1;
  if (cluster * fewest > plan.stages || tiles * cluster > kMaxCount) return false;
  const int64_t at_once = clusters_at_once(cluster, crew.blocks),
                turns = plan.stages / (cluster * fewest);
  if (cluster > 1 && tiles > 4 * at_once) return false;
  plan.splits = clamped(at_once / tiles, 1, least(max_splits, turns));
  plan.splits = ceil_div(plan.stages, ceil_div(plan.stages, plan.splits * cluster) * cluster);
  plan.blocks = plan.splits * cluster, plan.grid.blocks = tiles * plan.blocks;
  const int each = plan.x.bytes + plan.dy.bytes, own = ceil_div(plan.stages, plan.blocks);
  const int lines = ceil_div(8 * plan.x.strips.divisor() * plan.taps, kWarp),
            outs = least(kTileShapes[plan.shape].columns, plan.outs);
  plan.slice_columns =
      round_up(ceil_div(outs, most(plan.grid.threads / kWarp * cluster / lines, 1)), 8);
  plan.slices = SmallDivider(ceil_div(outs, plan.slice_columns));
  const int sums_bytes = kTileShapes[plan.shape].columns * plan.column_pitch * sizeof(float);
  plan.depth = least(least<int>(crew.memory(shared_bytes) / each,
                                plan.x.piece_bytes && plan.dy.piece_bytes ? kMaxDepth : 4),
                     own);
  if (is_wide) plan.depth = least(plan.depth, plan.stages / plan.blocks - 1);
  plan.mbarriers_offset = most(plan.depth * each, sums_bytes);
  plan.grid.shared_bytes = plan.mbarriers_offset + kRingMbarrierBytes;
  return plan.depth >= least(own, 2) && sums_bytes <= crew.memory(shared_bytes);
}

}  // namespace

void WgradFamily::candidates(const Problem& problem, Gpu gpu, Emit<Plan> emit) {
  const Wgrad& c = problem.wgrad;
  if (problem.pass != Pass::kWgrad || c.element_bytes != 2 || !suits(c, c.dy) ||
      c.instances > kMaxCount)
    return;
  const int64_t all_strips = ceil_div(c.channels, 8);
  for (int shape = 0; shape < int{std::size(kTileShapes)}; ++shape) {
    const int columns = kTileShapes[shape].columns;
    if (!suits_columns(columns, c.outs)) continue;
    for (const Crew crew : kCrews) {
      const int terms = 8 * crew.consumers * kTileShapes[shape].tiles;
      if (!crew.suits(kTileShapes[shape])) continue;
      for (const int taps : even_cuts(c.taps, terms)) {
        const int strips = balanced(all_strips, terms / taps);
        if (strips * taps <= terms - 8 * kTileShapes[shape].tiles)
          continue;  // a consumer would idle
        for (const int windows : {32, 64, 128, 256, 512}) {
          WgradPlan plan{};
          plan_base(plan, c, shape, crew, 1, taps);
          const auto x = plan_slots(c, strips, taps, windows, INT32_MAX, true),
                     dy = plan_slots(windows_of_dy(c), columns / 8, 1, windows, 0, false);
          if (!x || !dy) break;
          // The consumers count bytes from the first line of all, in 32 bits.
          if ((c.batch + 16) * (c.count + x->halo) * x->line_bytes > INT32_MAX) break;
          plan.x = *x, plan.dy = *dy, plan.stage_windows = windows,
          plan.stages = ceil_div(plan.windows, windows);
          plan.channel_tiles = SmallDivider(ceil_div(all_strips, strips)),
          plan.column_tiles = SmallDivider(ceil_div(c.outs, columns));
          plan.copies = x->piece_bytes || dy->piece_bytes;
          plan.gathers = !x->piece_bytes || !dy->piece_bytes;
          plan.tile_taps = SmallDivider(taps), plan.instances = SmallDivider(c.instances);
          plan.column_pitch = round_up(8 * strips * taps - 3, 16) + 4;
          const int64_t tiles = c.instances * c.groups * plan.column_tiles.divisor() *
                                plan.channel_tiles.divisor() * plan.tap_tiles.divisor();
          for (const int cluster : {1, 2, 4, 8}) {
            plan.grid.cluster = cluster, plan.cluster = SmallDivider(cluster);
            if (plan_memory(plan, tiles, crew, problem.max_splits(), gpu.shared_bytes)) emit(plan);
            if (plan.splits > 1 && cluster >= 4 &&
                plan_memory(plan, tiles, crew, 1, gpu.shared_bytes))
              emit(plan);
          }
        }
      }
    }
  }
}

Traits WgradFamily::traits(const Plan& plan) {
  return {"",
          {{{"tile", plan.shape},
            {"consumers", plan.consumers},
            {"threads", plan.grid.threads},
            {"blocks", plan.grid.blocks},
            {"cluster", plan.grid.cluster},
            {"taps", plan.taps},
            {"windows", plan.stage_windows},
            {"depth", plan.depth}}}};
}

}  // namespace jax_ops::dense::sm90_specialized
