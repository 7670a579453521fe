#include "ops/dense/sizing.h"

namespace jax_ops::dense {
namespace {

// With fewer outs, most of a team's square would be empty.
constexpr int64_t kFewestFanOuts = 40;
constexpr int64_t kLongestFanStride = 1024;
constexpr int64_t kFanDepth = 2;
constexpr int64_t kMostFanBlocks = 4;  // of a multiprocessor

}  // namespace

std::optional<FanPlan> plan_fan(const Correlation& c, int64_t max_parts, int shared_bytes) {
  if (!suits_tensor_cores(c) || !suits_boxes(c) || c.sets * c.channels != 1) return {};
  if (c.dilation != 1 || c.stride > kLongestFanStride || c.taps > kFanTaps || c.pad < 0) return {};
  const int64_t squares = ceil_div(c.outs, kTileRows);
  if (c.outs < kFewestFanOuts || squares > kFanRounds * kMaxTeams) return {};

  FanPlan plan{};
  plan.rounds = ceil_div(squares, kMaxTeams), plan.depth = kFanDepth, plan.has_pieces = true;
  const int teams = ceil_div(squares, plan.rounds), outs = teams * kTileRows;
  const int line = kTileRows * c.element_bytes;
  plan.columns_bytes = outs * line, plan.stage_bytes = (outs + kFanTaps) * line;
  plan.weights_offset = plan.depth * plan.stage_bytes;
  plan.spread_offset = plan.weights_offset + plan.rounds * teams * kFanTaps * line;
  plan.arrivals_offset = plan.spread_offset + teams * kFanTaps * kFanPitch * sizeof(float);
  const int64_t resident_teams = c.element_bytes == 2 ? 2 * kMaxTeams : kMaxTeams;
  const int64_t blocks = largest(least(resident_teams / teams, kMostFanBlocks), [&](int64_t n) {
    return plan.arrivals_offset <= block_bytes(n, shared_bytes);
  });

  const bool last = c.dy.channels_last();
  plan.halo = round_up((c.taps - 1) / c.stride, last ? 1 : kVectorBytes / c.element_bytes);
  // Positions past the last window get their zeros from windows that do not exist.
  const int64_t windows = most(c.count, ceil_div(c.x.length + c.pad, c.stride));
  const int64_t tiles = ceil_div(windows, kTileRows - plan.halo);
  if (blocks == 0 || c.batch * tiles > kMaxCount) return {};
  plan.items = c.batch * tiles;
  plan.parts = clamped(kNominalMultiprocessors * blocks / c.groups, 1,
                       least<int64_t>(plan.items, max_parts));
  // A block takes one item at a time, so few of them would leave the memory idle.
  if (c.groups * plan.parts < least<int64_t>(c.groups * plan.items / 4, kNominalMultiprocessors))
    return {};
  plan.grid = {c.groups * plan.parts, teams * kTeamThreads, plan.arrivals_offset + kArrivalsBytes};
  plan.window_tiles = SmallDivider(tiles), plan.groups = SmallDivider(c.groups);
  plan.stride = SmallDivider(c.stride);

  const int piece = piece_bytes(c.dy, c.outs, c.element_bytes);
  const int lines = last ? kTileRows : outs, line_bytes = last ? teams * line : line;
  plan.dy = plan_rectangle(piece, lines, line_bytes, plan.grid.threads);
  if (piece == kVectorBytes) plan.dy_boxes = panel_boxes(lines, line_bytes);
  return plan;
}

}  // namespace jax_ops::dense
