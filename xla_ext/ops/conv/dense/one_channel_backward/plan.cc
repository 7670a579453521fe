#include "ops/conv/dense/one_channel_backward/plan.h"
#include "ops/conv/dense/common/sizing.h"
#include "ops/conv/rates.h"

namespace jax_ops::dense::one_channel_backward {
namespace {

// With fewer outs, most of a warpgroup's square would be empty.
constexpr int64_t kFewestOuts = 40;
constexpr int64_t kLongestStride = 1024;
constexpr int64_t kDepth = 2;
constexpr int64_t kMostBlocks = 4;  // of a multiprocessor

std::optional<Plan> plan_of(const Wgrad& c, int64_t max_splits, Gpu gpu) {
  if (!suits_tensor_cores(c) || !suits_boxes(c) || c.groups * c.channels != 1) return {};
  if (c.dilation != 1 || c.stride > kLongestStride || c.taps > kMaxTaps || c.pad < 0) return {};
  const int64_t squares = ceil_div(c.outs, kTileRows);
  if (c.outs < kFewestOuts || squares > kMaxRounds * kMaxWarpgroups) return {};

  Plan plan{};
  plan.rounds = ceil_div(squares, kMaxWarpgroups), plan.depth = kDepth, plan.has_pieces = true;
  const int warpgroups = ceil_div(squares, plan.rounds), outs = warpgroups * kTileRows;
  const int line = kTileRows * c.element_bytes;
  plan.columns_bytes = outs * line, plan.stage_bytes = (outs + kMaxTaps) * line;
  plan.weights_offset = plan.depth * plan.stage_bytes;
  plan.spread_offset = plan.weights_offset + plan.rounds * warpgroups * kMaxTaps * line;
  plan.mbarriers_offset = plan.spread_offset + warpgroups * kMaxTaps * kSpreadPitch * sizeof(float);
  const int64_t resident_warpgroups =
      c.element_bytes == 2 && gpu.is_hopper ? 2 * kMaxWarpgroups : kMaxWarpgroups;
  const int64_t blocks =
      largest(least(resident_warpgroups / warpgroups, kMostBlocks),
              [&](int64_t n) { return plan.mbarriers_offset <= block_bytes(n, gpu.shared_bytes); });

  const bool last = c.dy.channels_last();
  plan.halo = round_up((c.taps - 1) / c.stride, last ? 1 : kVectorBytes / c.element_bytes);
  // Positions past the last window get their zeros from windows that do not exist.
  const int64_t windows = most(c.count, ceil_div(c.x.length + c.pad, c.stride));
  const int64_t tiles = ceil_div(windows, kTileRows - plan.halo);
  if (blocks == 0 || c.batch * tiles > kMaxCount) return {};
  plan.items = c.batch * tiles;
  plan.splits = clamped(gpu.multiprocessors * blocks / c.instances, 1,
                        least<int64_t>(plan.items, max_splits));
  // A block takes one item at a time, so few of them would leave the memory idle.
  if (c.instances * plan.splits < least<int64_t>(c.instances * plan.items / 4, gpu.multiprocessors))
    return {};
  plan.grid = {c.instances * plan.splits, warpgroups * kWarpgroupThreads,
               plan.mbarriers_offset + kMbarrierBytes};
  plan.window_tiles = SmallDivider(tiles), plan.instances = SmallDivider(c.instances);
  plan.stride = SmallDivider(c.stride);

  const int piece = piece_bytes(c.dy, c.outs, c.element_bytes);
  const int lines = last ? kTileRows : outs, line_bytes = last ? warpgroups * line : line;
  plan.dy = plan_rectangle(piece, lines, line_bytes, plan.grid.threads);
  if (piece == kVectorBytes) plan.dy_boxes = panel_boxes(lines, line_bytes);
  return plan;
}

}  // namespace

void Family::candidates(const Problem& problem, Emit<Plan> emit) {
  if (problem.pass != Pass::kBackward) return;
  if (const auto plan = plan_of(problem.wgrad, problem.max_splits(), problem.gpu)) emit(*plan);
}

Traits Family::traits(const Plan&) { return {}; }

Work Family::work(const Problem& problem, const Plan& plan, const Rates& k) {
  const Wgrad& c = problem.wgrad;
  const double stages = 1.0 * ceil_div(plan.items, plan.splits) * plan.rounds,
               threads =
                   ceil_div(plan.grid.blocks, problem.gpu.multiprocessors) * plan.grid.threads;
  const double thread = (plan.dy_boxes.count ? k.thread : k.copying_thread) * c.element_bytes;
  return {k.launch + k.partial_sum * plan.splits * c.sums.of[0].count,
          {stages * (k.stage + k.tap * c.taps), stages * threads * thread,
           k.byte * c.instances * c.batch * c.dy.batch_stride * c.element_bytes}};
}

}  // namespace jax_ops::dense::one_channel_backward
