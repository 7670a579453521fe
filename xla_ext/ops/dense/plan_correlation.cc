#include "ops/dense/sizing.h"

namespace jax_ops::dense {
namespace {

constexpr int64_t kCorrelationDepth = 2;
constexpr int64_t kMostBlocks = 3;  // of a multiprocessor
constexpr int64_t kMostWindows = 512;
// A part of the sums covers at least this many windows.
constexpr int64_t kSmallestPart = 32;

struct Choice {
  int shape, teams, split_bits;
  int64_t fewest_channels;
};

struct Candidate {
  CorrelationPlan plan;
  double cycles;
};

// Only 16-bit columns can be multiplied in the order of channels last.
bool is_transposed(const Correlation& c) { return c.dy.channels_last() && c.element_bytes == 2; }

std::optional<Candidate> try_choice(const Correlation& c, Choice choice, int64_t max_parts,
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
  const int blocks = least<int64_t>(shape.resident() / choice.teams, kMostBlocks);
  const int64_t memory = block_bytes(blocks, shared_bytes),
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
  const double copied = plan.columns_bytes + input(windows).bytes() + input(windows).turned_bytes();
  if (!plan_memory(plan, input(windows), false, plan.depth, memory)) return {};

  const int64_t column_tiles = ceil_div(c.outs, shape.columns),
                window_tiles = ceil_div(c.count, windows);
  const int64_t channel_tiles = ceil_div(c.channels, channels), tap_tiles = ceil_div(c.taps, taps);
  const int64_t tiles = c.groups * c.sets * column_tiles * channel_tiles * tap_tiles,
                items = c.batch * window_tiles;
  if (tiles > kMaxCount || items > kMaxCount) return {};
  const int64_t resident = kNominalMultiprocessors * blocks;
  const int64_t parts = ceil_div(items, ceil_div(items, clamped(resident / tiles, 1, max_parts)));
  plan.items = items, plan.parts = parts;
  plan.column_tiles = SmallDivider(column_tiles), plan.window_tiles = SmallDivider(window_tiles);
  plan.channel_tiles = SmallDivider(channel_tiles), plan.tap_tiles = SmallDivider(tap_tiles);
  plan.grid.blocks = tiles * parts, plan.grid.threads = choice.teams * kTeamThreads;

  // Rough clock cycles: the steps, the copies from L2, a stage's own latency, and the sums.
  const double busy = step_cycles(shape), steps = 1.0 * windows / step / (1 << choice.split_bits);
  const double stage =
      steps * most(busy * choice.teams, busy + 50) + copied / 40.0 + 100 * choice.teams;
  const double block = ceil_div(items, parts) * stage + plan.rows * shape.columns / 4.0;
  const double finish = parts > 1 ? 3000 + parts * (c.sums.of[0].count / 400.0) : 0;
  // A last wave that leaves blocks alone on their multiprocessors is hardly shorter than a full
  // one.
  const int64_t sharing = least<int64_t>(blocks, ceil_div(tiles * parts, kNominalMultiprocessors));
  return Candidate{plan,
                   ceil_div(tiles * parts, resident) * sharing * block * overlap(sharing) + finish};
}

}  // namespace

std::optional<CorrelationPlan> plan_correlation(const Correlation& c, int64_t max_parts,
                                                int shared_bytes) {
  if (!suits_tensor_cores(c)) return {};
  constexpr std::pair<int, int> kTeamsAndSplitBits[] = {{4, 0}, {3, 0}, {2, 0},
                                                        {4, 1}, {2, 1}, {4, 2}};
  std::optional<Candidate> best;
  for (int shape = 0; shape < int{std::size(kShapes)}; ++shape) {
    if (shape > 0 && kShapes[shape].columns >= 2 * round_up(c.outs, 16)) break;
    for (const auto& [teams, split_bits] : kTeamsAndSplitBits) {
      for (int64_t fewest : {int64_t{c.x.channels_last() ? 16 : 8}, c.channels}) {
        const auto tried =
            try_choice(c, {shape, teams, split_bits, fewest}, max_parts, shared_bytes);
        if (tried && (!best || tried->cycles < best->cycles)) best = tried;
      }
    }
  }
  if (!best) return {};

  CorrelationPlan plan = best->plan;
  const bool last = c.dy.channels_last();
  const int columns = kShapes[plan.shape].columns, windows = plan.input.windows;
  const int piece = last && !is_transposed(c) ? 4 : piece_bytes(c.dy, c.outs, c.element_bytes);
  const int lines = last ? windows : columns,
            line_bytes = (last ? columns : windows) * c.element_bytes;
  plan.dy = plan_rectangle(piece, lines, line_bytes, plan.grid.threads);
  if (piece == kVectorBytes && suits_boxes(c)) plan.dy_boxes = panel_boxes(lines, line_bytes);
  plan.sets = SmallDivider(c.sets), plan.groups = SmallDivider(c.groups);
  plan.channels = SmallDivider(plan.input.channels), plan.taps = SmallDivider(plan.input.taps);
  return plan;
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
