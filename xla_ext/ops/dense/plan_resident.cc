#include <algorithm>

#include "ops/dense/sizing.h"

namespace jax_ops::dense {
namespace {

bool suits(const Product& p) {
  const bool first = !p.x.channels_last() && !p.y.channels_last();
  const bool shared = p.groups == 1 || !(p.weight.group_stride || p.bias.group_stride);
  // Fewer channels would not fill a step, and an even stride would need gaps in x.
  return suits_tensor_cores(p) && p.element_bytes == 2 && first && shared && p.channels > 8 &&
         p.stride % 2 == 1 && p.out_stride == 1 && p.count % 4 == 0;
}

std::optional<ResidentPlan> try_blocks(const Product& p, int shape, int teams, int blocks,
                                       int shared_bytes) {
  ResidentPlan plan{};
  plan.shape = shape, plan.rows = teams * kResidentTiles * kTileRows;
  const int64_t channels = round_up(p.channels, 16), tiles = ceil_div(p.count, plan.rows);
  const int64_t items = p.groups * p.batch * p.sets * tiles;
  // TensorProduct shares out the steps of rows that are few or short.
  if (items < kNominalMultiprocessors || items > kMaxCount || 2 * p.count <= plan.rows) return {};
  const InputSize input(p, channels, p.taps, least<int64_t>(plan.rows, p.count), false);
  const int64_t weights = panel_bytes(kResidentColumns[shape], channels * p.taps * p.element_bytes);
  if (input.spoils_boxes() || !stages_fit(input, weights, 1, block_bytes(blocks, shared_bytes)))
    return {};

  plan.grid = {least<int64_t>(items, kNominalMultiprocessors * blocks) / p.sets * p.sets,
               teams * kTeamThreads};
  if (2 * plan.grid.blocks <= least<int64_t>(items, kNominalMultiprocessors * blocks)) return {};
  plan.input = input.plan(p, plan.grid.threads);
  plan.items = items, plan.channels = channels, plan.taps = p.taps;
  plan.columns_bytes = weights, plan.packed_bytes = p.sets * weights;
  plan.turned_offset = weights + plan.input.segments * plan.input.segment_bytes;
  plan.arrivals_offset = plan.turned_offset + input.turned_bytes();
  plan.table_offset = plan.arrivals_offset + kArrivalsBytes;
  plan.grid.shared_bytes = plan.table_offset + kResidentColumns[shape] * sizeof(float);
  plan.window_tiles = SmallDivider(tiles), plan.sets = SmallDivider(p.sets);
  plan.batch = SmallDivider(p.batch), plan.steps_of_tap = SmallDivider(channels / 16);
  plan.terms = SmallDivider(channels);
  plan.kinds[0] = {0, int(p.outs), 0, SmallDivider(1)}, plan.kinds[1].first = INT32_MAX;
  return plan;
}

}  // namespace

std::optional<ResidentPlan> plan_resident(const Product& p, int64_t workspace_bytes,
                                          int shared_bytes) {
  const int* columns = std::ranges::lower_bound(kResidentColumns, p.outs);
  if (!suits(p) || columns == std::end(kResidentColumns)) return {};
  constexpr std::pair<int, int> kTeamsAndBlocks[] = {{2, 3}, {3, 2}, {2, 2}, {4, 1}};
  for (const auto& [teams, blocks] : kTeamsAndBlocks) {
    if (teams * blocks > TeamShape{*columns, kResidentTiles}.resident()) continue;
    const auto plan = try_blocks(p, columns - kResidentColumns, teams, blocks, shared_bytes);
    if (plan && plan->packed_bytes <= workspace_bytes) return plan;
  }
  return {};
}

}  // namespace jax_ops::dense
