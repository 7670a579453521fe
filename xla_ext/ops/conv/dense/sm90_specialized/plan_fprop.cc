#include <algorithm>

#include "ops/conv/dense/sm90_specialized/sizing.h"

namespace jax_ops::dense::sm90_specialized {
namespace {

enum class Weights { kStreamed, kResident, kGathered };

void plan_stores(FpropPlan& plan, const Fprop& p) {
  StorePlan& out = plan.stores;
  const TileShape shape = kTileShapes[plan.shape];
  out = {nullptr,
         nullptr,
         p.y.instance_stride,
         int(p.y.batch_stride),
         int(p.y.channel_stride),
         int(p.y.position_stride),
         int(p.y.length),
         int(p.out_stride),
         int(p.out_offset)};
  const bool last = out.channels_last = p.y.channels_last();
  out.has_even_lines = p.out_stride == 1 && p.out_offset == 0 && p.count == p.y.length;
  const int64_t adjacent = last ? p.outs : out.has_even_lines ? p.count : 1;
  out.bytes = piece_bytes(adjacent, p.element_bytes),
  out.pitch = staged_pitch(p.element_bytes, last);
  const int columns = least(shape.columns, kChunkColumns), windows = 16 * shape.tiles;
  const int elements = last ? least<int64_t>(columns, p.outs * p.phases) : windows;
  // With channels first, the phases of a window are adjacent in y but on different staged lines.
  out.lane_bits = least(ceil_log2(ceil_div(elements * p.element_bytes, out.bytes)),
                        last ? 5 : most(5 - ceil_log2(p.phases - p.short_phases), 0));
  out.adjacent =
      last && out.bytes == kVectorBytes ? adjacent_outs(p.element_bytes, shape.columns) : 0;
  plan.warp_bytes = kWarp * 8 + shape.columns * 12 + (last ? windows : columns) * out.pitch;
}

void plan_weights(FpropPlan& plan, const Fprop& p) {
  const int columns = kTileShapes[plan.shape].columns,
            terms = round_up(plan.taps * plan.x.strips.divisor(), 2);
  plan.weights = {{},
                  int(p.at.origin),
                  int(p.at.group),
                  int(p.at.out),
                  int(p.at.channel),
                  int(p.at.tap),
                  terms * columns * kVectorBytes,
                  SmallDivider(terms),
                  SmallDivider(plan.taps),
                  SmallDivider(columns / 4)};
  plan.column_tiles = SmallDivider(plan_columns(plan.weights.kinds, p, columns));
}

// Settles the grid and shared memory of a plan whose tiles are settled.
bool plan_memory(FpropPlan& plan, const Fprop& p, Crew crew, Weights weights,
                 int64_t workspace_bytes, int shared_bytes) {
  const int cluster = plan.grid.cluster;
  const int64_t tiles = p.groups * plan.column_tiles.divisor(),
                items = p.instances * tiles * plan.window_tiles.divisor();
  const int64_t at_once = clusters_at_once(cluster, crew.blocks);
  if (items > kMaxCount || (cluster > 1 && items > at_once)) return false;
  plan.items = items, plan.clusters = least(items, at_once);
  plan.resident = weights != Weights::kStreamed;
  if (items > at_once && plan.resident) {
    if (tiles > at_once || p.weight.instance_stride) return false;
    plan.clusters = at_once / tiles * tiles;
  } else if (items > at_once && p.short_phases) {
    --plan.clusters;  // an even number would keep some to the short phases
  }
  plan.grid.blocks = plan.clusters * cluster;
  const double packed =
      1.0 * (p.weight.instance_stride ? p.instances : 1) * tiles * plan.stages * plan.weights.bytes;
  if (weights == Weights::kGathered ? p.weight.type != p.type
                                    : packed > least(workspace_bytes, kMaxCount))
    return false;
  plan.packed_bytes = weights == Weights::kGathered ? 0 : packed;

  plan.table_steps = round_up(plan.weights.terms.divisor() / 2, 2);
  const int warps = 4 * crew.consumers, table_bytes = 2 * plan.table_steps * sizeof(int);
  const int64_t memory = crew.memory(shared_bytes) - warps * plan.warp_bytes - table_bytes - 128;
  const int64_t kept = plan.resident * int64_t{plan.split_stages} * plan.weights.bytes,
                each = plan.x.bytes + !plan.resident * plan.weights.bytes;
  const int64_t all_stages = ceil_div(items, plan.clusters) * plan.split_stages;
  const int splits_bytes = (cluster > 1) * round_up(warps, cluster) * kWarp *
                           kTileShapes[plan.shape].sums() * sizeof(float);
  plan.depth = std::min<int64_t>({(memory - kept) / each, (memory - splits_bytes) / plan.x.bytes,
                                  plan.x.piece_bytes ? kMaxDepth : 4, all_stages});
  if (plan.depth < least<int64_t>(all_stages, 2)) return false;
  plan.weights_offset = round_up(plan.depth * plan.x.bytes, 128);
  plan.stores_offset =
      plan.weights_offset +
      most<int64_t>(plan.resident ? kept : plan.depth * plan.weights.bytes, splits_bytes);
  plan.table_offset = plan.stores_offset + warps * plan.warp_bytes;
  plan.mbarriers_offset = plan.table_offset + table_bytes;
  plan.grid.shared_bytes = plan.mbarriers_offset + kRingMbarrierBytes;
  return true;
}

}  // namespace

void FpropFamily::candidates(const Problem& problem, Gpu gpu, Emit<Plan> emit) {
  const Fprop& p = problem.fprop;
  // One channel would leave most of each strip empty; the multistage kernel overlays its taps.
  if (problem.pass != Pass::kFprop || p.channels == 1 || !suits(p, p.y) ||
      p.at.group * p.groups > kMaxCount)
    return;
  const int64_t all_strips = ceil_div(p.channels * p.element_bytes, kVectorBytes);
  for (int shape = 0; shape < int{std::size(kTileShapes)}; ++shape) {
    if (!suits_columns(kTileShapes[shape].columns, p.outs * (p.phases - p.short_phases))) continue;
    for (const Crew crew : kCrews) {
      if (!crew.suits(kTileShapes[shape])) continue;
      for (const int taps : even_cuts(p.taps, 64)) {
        for (const int strips : {2, 4, 8, 16}) {
          if (strips >= 2 * all_strips && strips > 2) break;
          if (taps < p.taps && taps * strips < 8) continue;
          FpropPlan plan{};
          plan_base(plan, p, shape, crew, 1, taps);
          const int64_t channel_tiles = ceil_div(all_strips, strips);
          const auto x = plan_slots(p, ceil_div(all_strips, channel_tiles), taps,
                                    least(plan.rows(), plan.windows), p.batch - 1, true);
          if (!x) break;
          plan.x = *x, plan.stages = channel_tiles * plan.tap_tiles.divisor();
          plan.copies = x->piece_bytes, plan.gathers = !x->piece_bytes;
          plan.window_tiles = SmallDivider(ceil_div(plan.windows, plan.rows()));
          plan_weights(plan, p), plan_stores(plan, p);
          for (const int cluster : {1, 2, 3, 4, 8}) {
            plan.grid.cluster = cluster, plan.cluster = SmallDivider(cluster);
            plan.split_stages = ceil_div(plan.stages, cluster);
            if (ceil_div(plan.stages, plan.split_stages) < cluster) continue;
            for (const Weights weights :
                 {Weights::kStreamed, Weights::kResident, Weights::kGathered}) {
              if (plan_memory(plan, p, crew, weights, problem.workspace_bytes, gpu.shared_bytes))
                emit(plan);
            }
          }
        }
      }
    }
  }
}

Traits FpropFamily::traits(const Plan& plan) {
  return {"",
          {{{"tile", plan.shape},
            {"consumers", plan.consumers},
            {"threads", plan.grid.threads},
            {"blocks", plan.grid.blocks},
            {"cluster", plan.grid.cluster},
            {"taps", plan.taps},
            {"strips", plan.x.strips.divisor()},
            {"depth", plan.depth},
            {"weights", plan.resident + !plan.packed_bytes}}}};
}

}  // namespace jax_ops::dense::sm90_specialized
