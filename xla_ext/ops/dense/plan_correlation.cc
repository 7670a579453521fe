#include "base/remembered.h"
#include "ops/dense/sizing.h"

namespace jax_ops::dense {
namespace {

constexpr int64_t kCorrelationDepth = 2;
constexpr int64_t kMostWindows = 512;
// A part of the sums covers at least this many windows.
constexpr int64_t kSmallestPart = 32;

struct Choice {
  int shape, teams, split_bits, blocks;  // of a multiprocessor
  int64_t fewest_channels;
};

// Only 16-bit columns can be multiplied in the order of channels last.
bool is_transposed(const Correlation& c) { return c.dy.channels_last() && c.element_bytes == 2; }

void plan_dy(CorrelationPlan& plan, const Correlation& c) {
  const bool last = c.dy.channels_last();
  const int columns = kShapes[plan.shape].columns, windows = plan.input.windows;
  const int piece = last && !is_transposed(c) ? 4 : piece_bytes(c.dy, c.outs, c.element_bytes);
  const int lines = last ? windows : columns,
            line_bytes = (last ? columns : windows) * c.element_bytes;
  plan.dy = plan_rectangle(piece, lines, line_bytes, plan.grid.threads);
  if (piece == kVectorBytes && suits_boxes(c)) plan.dy_boxes = panel_boxes(lines, line_bytes);
}

std::optional<CorrelationPlan> plan_choice(const Correlation& c, Choice choice, int64_t max_parts,
                                           int shared_bytes) {
  const TeamShape shape = kShapes[choice.shape];
  CorrelationPlan plan{};
  plan.shape = choice.shape, plan.split_bits = choice.split_bits, plan.depth = kCorrelationDepth;
  plan.rows = kTileRows * shape.tiles * choice.teams >> choice.split_bits;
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
  const int64_t memory = block_bytes(choice.blocks, shared_bytes),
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
  plan.input = input(windows).plan(c, choice.teams * kTeamThreads);
  plan.columns_bytes = dy_bytes(windows);
  if (!plan_memory(plan, input(windows), false, plan.depth, memory)) return {};

  const int64_t column_tiles = ceil_div(c.outs, shape.columns),
                window_tiles = ceil_div(c.count, windows);
  const int64_t channel_tiles = ceil_div(c.channels, channels), tap_tiles = ceil_div(c.taps, taps);
  const int64_t tiles = c.groups * c.sets * column_tiles * channel_tiles * tap_tiles,
                items = c.batch * window_tiles;
  if (tiles > kMaxCount || items > kMaxCount) return {};
  const int64_t resident = kNominalMultiprocessors * choice.blocks;
  const int64_t parts = ceil_div(items, ceil_div(items, clamped(resident / tiles, 1, max_parts)));
  plan.items = items, plan.parts = parts;
  plan.column_tiles = SmallDivider(column_tiles), plan.window_tiles = SmallDivider(window_tiles);
  plan.channel_tiles = SmallDivider(channel_tiles), plan.tap_tiles = SmallDivider(tap_tiles);
  plan.grid.blocks = tiles * parts, plan.grid.threads = choice.teams * kTeamThreads;
  plan.sets = SmallDivider(c.sets), plan.groups = SmallDivider(c.groups);
  plan.channels = SmallDivider(channels), plan.taps = SmallDivider(taps);
  while (c.element_bytes == 2 && channel_tiles * tap_tiles >> plan.bias_bits > 1 &&
         shape.columns % (32 << plan.bias_bits) == 0)
    ++plan.bias_bits;
  plan_dy(plan, c);
  plan.cycles = cycles_of(c, plan, choice.blocks);
  return plan;
}

std::optional<CorrelationPlan> fastest(const Correlation& c, int64_t max_parts, int shared_bytes) {
  constexpr std::pair<int, int> kTeamsAndSplitBits[] = {{4, 0}, {3, 0}, {2, 0},
                                                        {4, 1}, {2, 1}, {4, 2}};
  std::optional<CorrelationPlan> best;
  for (int shape = 0; shape < int{std::size(kShapes)}; ++shape) {
    if (shape > 0 && kShapes[shape].columns >= 2 * round_up(c.outs, 16)) break;
    for (const auto& [teams, split_bits] : kTeamsAndSplitBits) {
      for (int blocks = kShapes[shape].resident() / teams; blocks > 0; --blocks) {
        for (const int64_t fewest :
             {int64_t{c.x.channels_last() ? 16 : 8}, int64_t{32}, int64_t{64}, c.channels}) {
          const auto plan =
              plan_choice(c, {shape, teams, split_bits, blocks, fewest}, max_parts, shared_bytes);
          if (plan && (!best || plan->cycles < best->cycles)) best = plan;
        }
      }
    }
  }
  return best;
}

}  // namespace

std::optional<CorrelationPlan> plan_correlation(const Correlation& c, int64_t max_parts,
                                                int shared_bytes) {
  if (!suits_tensor_cores(c)) return {};
  return remembered<fastest>(without_arrays(c), max_parts, shared_bytes);
}

int64_t general_parts(const Correlation& c, int64_t max_parts) {
  constexpr int64_t kBusyWarps = 16384, kWindowsOfWarp = 1024;
  const int64_t sums = c.groups * c.sets * c.outs * (c.channels * c.taps + 1);
  return clamped(least(kBusyWarps / sums, c.batch * c.count / kWindowsOfWarp), 1, max_parts);
}

int64_t correlation_workspace_bytes(int64_t windows, int64_t sums, bool f64) {
  const Type type = f64 ? Type::kF64 : Type::kF32;
  const int64_t wanted = least<int64_t>(windows / kSmallestPart, 4 * kNominalMultiprocessors);
  const int64_t parts = least(wanted, reduce::parts_that_fit(kMaxPartialBytes, sums, type));
  return parts <= 1 ? 0 : reduce::partial_bytes(parts, sums, type);
}

}  // namespace jax_ops::dense
