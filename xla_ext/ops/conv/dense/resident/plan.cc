#include <algorithm>

#include "ops/conv/dense/common/sizing.h"
#include "ops/conv/dense/resident/plan.h"
#include "ops/conv/rates.h"

namespace jax_ops::dense::resident {
namespace {

bool suits(const Fprop& p) {
  const bool first = !p.x.channels_last() && !p.y.channels_last();
  const bool shared = p.instances == 1 || !(p.weight.instance_stride || p.bias.instance_stride);
  // Fewer channels would not fill a step, and an even stride would need gaps in x.
  return suits_tensor_cores(p) && p.element_bytes == 2 && first && shared && p.channels > 8 &&
         p.stride % 2 == 1 && p.out_stride == 1 && p.count % 4 == 0;
}

std::optional<Plan> try_blocks(const Fprop& p, int shape, int warpgroups, int blocks,
                               int shared_bytes) {
  Plan plan{};
  plan.shape = shape, plan.rows = warpgroups * kResidentTiles * kTileRows;
  const int64_t channels = round_up(p.channels, 16), tiles = ceil_div(p.count, plan.rows);
  const int64_t items = p.instances * p.batch * p.groups * tiles;
  // FpropKernel shares out the steps of rows that are few or short.
  if (items < kNominalMultiprocessors || items > kMaxCount || 2 * p.count <= plan.rows) return {};
  const InputSize input(p, channels, p.taps, least<int64_t>(plan.rows, p.count), false);
  const int64_t weights = panel_bytes(kResidentColumns[shape], channels * p.taps * p.element_bytes);
  if (input.spoils_boxes() || !stages_fit(input, weights, 1, block_bytes(blocks, shared_bytes)))
    return {};

  plan.grid = {least<int64_t>(items, kNominalMultiprocessors * blocks) / p.groups * p.groups,
               warpgroups * kWarpgroupThreads};
  if (2 * plan.grid.blocks <= least<int64_t>(items, kNominalMultiprocessors * blocks)) return {};
  plan.input = input.plan(p, plan.grid.threads);
  plan.items = items, plan.channels = channels, plan.taps = p.taps;
  plan.columns_bytes = weights, plan.packed_bytes = p.groups * weights;
  plan.transposed_offset = weights + plan.input.segments * plan.input.segment_bytes;
  plan.mbarriers_offset = plan.transposed_offset + input.transposed_bytes();
  plan.table_offset = plan.mbarriers_offset + kMbarrierBytes;
  plan.grid.shared_bytes = plan.table_offset + kResidentColumns[shape] * sizeof(float);
  plan.window_tiles = SmallDivider(tiles), plan.groups = SmallDivider(p.groups);
  plan.batch = SmallDivider(p.batch), plan.steps_of_tap = SmallDivider(channels / 16);
  plan.terms = SmallDivider(channels);
  plan.kinds[0] = {0, int(p.outs), 0, SmallDivider(1)}, plan.kinds[1].first = INT32_MAX;
  return plan;
}

}  // namespace

void Family::candidates(const Problem& problem, Gpu gpu, Emit<Plan> emit) {
  const Fprop& p = problem.fprop;
  const int* columns = std::ranges::lower_bound(kResidentColumns, p.outs);
  if (problem.pass != Pass::kFprop || !suits(p) || columns == std::end(kResidentColumns)) return;
  constexpr std::pair<int, int> kWarpgroupsAndBlocks[] = {{2, 3}, {3, 2}, {2, 2}, {4, 1}};
  for (const auto& [warpgroups, blocks] : kWarpgroupsAndBlocks) {
    if (warpgroups * blocks > WarpgroupShape{*columns, kResidentTiles}.resident()) continue;
    const auto plan =
        try_blocks(p, columns - kResidentColumns, warpgroups, blocks, gpu.shared_bytes);
    if (plan && plan->packed_bytes <= problem.workspace_bytes) return emit(*plan);
  }
}

Traits Family::traits(const Plan& plan) { return {"", {{{"tile", plan.shape}}}}; }

Work Family::work(const Problem& problem, const Plan& plan, const Rates& k) {
  const Fprop& p = problem.fprop;
  const double rows = 1.0 * ceil_div(plan.items, kNominalMultiprocessors) * plan.rows;
  return {k.launch,
          {rows * plan.channels *
               (k.channel + p.taps * (k.term + k.column * kResidentColumns[plan.shape])),
           k.element * p.batch * (p.x.batch_stride + p.y.batch_stride)}};
}

}  // namespace jax_ops::dense::resident
