#include "ops/conv/dense/common/sizing.h"
#include "ops/conv/dense/multistage/plan.h"

namespace jax_ops::dense::multistage {
namespace {

constexpr int64_t kDepth = 2;
constexpr int64_t kMostWindows = 512;

struct Choice {
  int shape, warpgroups, slice_bits, blocks;  // of a multiprocessor
  int64_t fewest_channels;
};

// Only 16-bit columns can be multiplied in the order of channels last.
bool is_transposed(const Wgrad& c) { return c.dy.channels_last() && c.element_bytes == 2; }

void plan_dy(WgradPlan& plan, const Wgrad& c) {
  const bool last = c.dy.channels_last();
  const int columns = kShapes[plan.shape].columns, windows = plan.input.windows;
  const int piece = last && !is_transposed(c) ? 4 : piece_bytes(c.dy, c.outs, c.element_bytes);
  const int lines = last ? windows : columns,
            line_bytes = (last ? columns : windows) * c.element_bytes;
  plan.dy = plan_rectangle(piece, lines, line_bytes, plan.grid.threads);
  if (piece != kVectorBytes || !suits_boxes(c)) return;
  plan.dy_boxes = panel_boxes(lines, line_bytes);
  // dbias needs dy as it is, which costs the block a pass over each stage.
  plan.dy_boxes.rounded = c.type == Type::kF32 && !c.sums.of[1].data;
}

std::optional<WgradPlan> plan_choice(const Wgrad& c, Choice choice, int64_t max_splits, Gpu gpu) {
  const WarpgroupShape shape = kShapes[choice.shape];
  WgradPlan plan{};
  plan.shape = choice.shape, plan.slice_bits = choice.slice_bits, plan.depth = kDepth;
  plan.rows = kTileRows * shape.tiles * choice.warpgroups >> choice.slice_bits;
  const int64_t unit = c.x.channels_last() || c.channels >= 8 ? 8 : c.channels;
  const int64_t fewest = round_up(least(choice.fewest_channels, c.channels), unit);
  if (fewest > plan.rows) return {};
  const int64_t taps = balanced(c.taps, plan.rows / fewest);
  const int64_t channels = balanced(c.channels, plan.rows / taps, unit);

  const int64_t step = kStepBytes / c.element_bytes;
  const auto input = [&](int64_t windows) {
    return InputSize(c, channels, taps, windows, c.element_bytes == 4 && c.x.channels_last());
  };
  const auto dy_bytes = [&](int64_t windows) {
    return is_transposed(c) ? panel_bytes(windows, 2 * shape.columns)
                            : panel_bytes(shape.columns, windows * c.element_bytes);
  };
  const int64_t memory = block_bytes(choice.blocks, gpu.shared_bytes),
                longest = is_transposed(c) ? device::Boxes::kMaxLines : kMostWindows;
  const int64_t limit =
      step * largest(least(ceil_div(c.count, step), longest / step), [&](int64_t steps) {
        const InputSize size = input(steps * step);
        if (size.spoils_boxes() && !input(4 * step).spoils_boxes()) return false;
        return stages_fit(size, dy_bytes(steps * step), plan.depth, memory);
      });
  if (limit == 0) return {};
  // Long rows are cut at whole cache lines.
  const int64_t line = 4 * step, windows = c.count > 8 * limit && limit > line
                                               ? limit / line * line
                                               : balanced(c.count, limit, step);
  plan.input = input(windows).plan(c, choice.warpgroups * kWarpgroupThreads);
  plan.columns_bytes = dy_bytes(windows);
  if (!plan_memory(plan, input(windows), false, plan.depth, memory)) return {};

  const int64_t column_tiles = ceil_div(c.outs, shape.columns),
                window_tiles = ceil_div(c.count, windows);
  const int64_t channel_tiles = ceil_div(c.channels, channels), tap_tiles = ceil_div(c.taps, taps);
  const int64_t tiles = c.instances * c.groups * column_tiles * channel_tiles * tap_tiles,
                items = c.batch * window_tiles;
  if (tiles > kMaxCount || items > kMaxCount) return {};
  const int64_t resident = gpu.multiprocessors * choice.blocks;
  const int64_t splits = ceil_div(items, ceil_div(items, clamped(resident / tiles, 1, max_splits)));
  plan.items = items, plan.splits = splits;
  plan.column_tiles = SmallDivider(column_tiles), plan.window_tiles = SmallDivider(window_tiles);
  plan.channel_tiles = SmallDivider(channel_tiles), plan.tap_tiles = SmallDivider(tap_tiles);
  plan.grid.blocks = tiles * splits, plan.grid.threads = choice.warpgroups * kWarpgroupThreads;
  plan.groups = SmallDivider(c.groups), plan.instances = SmallDivider(c.instances);
  plan.channels = SmallDivider(channels), plan.taps = SmallDivider(taps);
  while (c.element_bytes == 2 && channel_tiles * tap_tiles >> plan.bias_bits > 1 &&
         shape.columns % (32 << plan.bias_bits) == 0)
    ++plan.bias_bits;
  plan_dy(plan, c);
  return plan;
}

}  // namespace

void WgradFamily::candidates(const Problem& problem, Emit<Plan> emit) {
  const Wgrad& c = problem.wgrad;
  if (problem.pass != Pass::kWgrad || !suits_tensor_cores(c)) return;
  constexpr std::pair<int, int> kWarpgroupsAndSliceBits[] = {{4, 0}, {3, 0}, {2, 0},
                                                             {4, 1}, {2, 1}, {4, 2}};
  for (int shape = 0; shape < int{std::size(kShapes)}; ++shape) {
    if (shape > 0 && kShapes[shape].columns >= 2 * round_up(c.outs, 16)) break;
    for (const auto& [warpgroups, slice_bits] : kWarpgroupsAndSliceBits) {
      for (int blocks = kShapes[shape].resident(problem.gpu.is_hopper) / warpgroups; blocks > 0;
           --blocks) {
        for (const int64_t fewest :
             {int64_t{c.x.channels_last() ? 16 : 8}, int64_t{32}, int64_t{64}, c.channels}) {
          const auto plan = plan_choice(c, {shape, warpgroups, slice_bits, blocks, fewest},
                                        problem.max_splits(), problem.gpu);
          if (plan) emit({*plan, blocks});
        }
      }
    }
  }
}

Traits WgradFamily::traits(const Plan& plan) {
  return {"",
          {{{"tile", plan.shape},
            {"rows", plan.rows},
            {"threads", plan.grid.threads},
            {"resident", plan.resident_blocks},
            {"channels", plan.input.channels},
            {"taps", plan.input.taps}}}};
}

}  // namespace jax_ops::dense::multistage
