#include "ops/dense/sizing.h"

namespace jax_ops::dense {
namespace {

constexpr int64_t kProductDepth = 2;
// With channels last, a stage takes this much of each position before it takes more taps.
constexpr int64_t kPositionBytes = 64;
// A kernel that packs the weights pays once a block would gather this many. It must wait for
// single 16-bit ones.
constexpr int64_t kGatheredWeights = 20000, kGatheredHalves = 4096;
// Unfolding copies each element by itself for every tap, which only this few channels repay.
constexpr int64_t kMostUnfolded = 4;

struct Choice {
  int shape, teams, split_bits, blocks;  // of a multiprocessor

  int rows() const { return kTileRows * kShapes[shape].tiles * teams >> split_bits; }
};

// Folded tiles overlap, by whole vectors.
int64_t overlap_of(const Product& p) { return round_up((p.outs - 1) * p.fold, 8); }

int64_t items_of(const Product& p, Choice choice) {
  return p.groups * p.batch * p.sets * ceil_div(p.count, choice.rows() - overlap_of(p)) *
         ceil_div(p.outs * p.phases, kShapes[choice.shape].columns);
}

// Rough clock cycles: the steps, the copies from L2, the results, and an item's own latency.
double cost_of(const Product& p, Choice choice, int shared_bytes) {
  const TeamShape shape = kShapes[choice.shape];
  const double steps = ceil_div(p.channels * p.taps * p.element_bytes, kStepBytes);
  const double busy = step_cycles(shape), rows = least<int64_t>(choice.rows(), p.count);
  const double copied =
      steps * kStepBytes * shape.columns + rows * p.stride * p.channels * p.element_bytes;
  const double item = steps / (1 << choice.split_bits) * most(busy * choice.teams, busy + 50) +
                      copied / 40 + choice.rows() * shape.columns / 16.0 + 100 * choice.teams;
  // Lines too long for a box are copied more slowly, and those too long for a stage much more so.
  const double span = rows * p.stride, line = span * p.element_bytes;
  const double thinnest = span * (p.x.channels_last()    ? 2 * 48
                                  : p.element_bytes == 2 ? 2 * 32 + 48
                                                         : 2 * 32);
  const bool unboxed = !p.x.channels_last() && line > device::Boxes::kMaxLineBytes * 7 / 8;
  const double penalty = p.channels == 1                                             ? 1
                         : thinnest > 0.6 * block_bytes(choice.blocks, shared_bytes) ? 4
                         : unboxed                                                   ? 1.5
                                                                                     : 1;
  return ceil_div(items_of(p, choice), kNominalMultiprocessors) * item * overlap(choice.blocks) *
         penalty;
}

// The cheapest choice among the first `shapes` of kShapes.
Choice choose(const Product& p, int shapes, int shared_bytes) {
  Choice best{};
  double lowest = 0;
  for (int shape = 0; shape < shapes; ++shape) {
    // The narrowest tile does little with each stage, which must then be large.
    const int blocks = shape == 0 ? 2 : kShapes[shape].resident() / 2;
    for (const Choice choice : {Choice{shape, 4, 0, 1},
                                {shape, 4, 1, 1},
                                {shape, 4, 2, 1},
                                {shape, 2, 0, blocks},
                                {shape, 2, 1, blocks}}) {
      // Two teams are too few for a block that has a multiprocessor to itself.
      if (choice.teams == 2 && items_of(p, choice) <= kNominalMultiprocessors) continue;
      const double cost = cost_of(p, choice, shared_bytes);
      if (lowest == 0 || cost < lowest) best = choice, lowest = cost;
    }
  }
  return best;
}

// The windows as a stage sees them once they are unfolded.
Windows unfold(Windows w) {
  w.channels *= w.taps;
  w.taps = w.stride = w.x.position_stride = w.x.length = 1;
  return w;
}

// Takes as many taps as fit, and then as many channels.
bool plan_stage(ProductPlan& plan, const Windows& w, bool columns_first, int buffers,
                int64_t memory) {
  const int64_t step = kStepBytes / w.element_bytes, columns = kShapes[plan.shape].columns;
  const auto input = [&](int64_t channels, int64_t taps) {
    return InputSize(w, channels, taps,
                     least<int64_t>(plan.rows, w.count + plan.rows - plan.advance),
                     w.element_bytes == 4 && !w.x.channels_last());
  };
  const auto fits = [&](int64_t channels, int64_t taps) {
    const InputSize size = input(channels, taps);
    if (size.spoils_boxes() && !input(step, taps).spoils_boxes()) return false;
    return stages_fit(size, panel_bytes(columns, channels * taps * w.element_bytes), buffers,
                      memory);
  };
  const int64_t steps = ceil_div(w.channels, step);
  const int64_t wanted = steps == 3 ? 3 : balanced(steps, kPositionBytes / kStepBytes);
  const int64_t fewest = w.x.channels_last() && fits(wanted * step, 1) ? wanted : 1;
  const int64_t most_taps =
      largest(least(w.taps, memory), [&](int64_t n) { return fits(fewest * step, n); });
  if (most_taps == 0) return false;
  const int64_t taps = balanced(w.taps, most_taps);
  const int64_t most_steps =
      largest(least(steps, memory), [&](int64_t n) { return fits(n * step, taps); });
  if (most_steps == 0) return false;
  // The last tile's missing channels are multiplied too, so a tile that divides them is better.
  int64_t channels = balanced(steps, most_steps) * step;
  for (int64_t n = most_steps; n > most_steps / 2; --n) {
    if (steps % n != 0) continue;
    channels = n * step;
    break;
  }
  plan.input = input(channels, taps).plan(w, plan.grid.threads);
  plan.channels = channels, plan.taps = taps;
  plan.columns_bytes = panel_bytes(columns, channels * taps * w.element_bytes);
  plan.channel_tiles = SmallDivider(ceil_div(w.channels, channels));
  plan.tap_tiles = SmallDivider(ceil_div(w.taps, taps));
  plan.stages = SmallDivider(plan.channel_tiles.divisor() * plan.tap_tiles.divisor());
  plan.steps_of_tap = SmallDivider(channels / step);
  return plan_memory(plan, input(channels, taps), columns_first, buffers, memory);
}

// One channel's taps are one stage, padded to whole steps.
bool plan_overlaid(ProductPlan& plan, const Windows& w, bool columns_first, int buffers,
                   int64_t memory) {
  const int64_t step = kStepBytes / w.element_bytes, taps = round_up(w.taps, step);
  const InputSize input(w, 1, taps, least<int64_t>(plan.rows, w.count), false);
  const int64_t columns_bytes = panel_bytes(kShapes[plan.shape].columns, taps * w.element_bytes);
  if (w.channels != 1 || w.x.channels_last() || input.segments > 1 ||
      !stages_fit(input, columns_bytes, buffers, memory))
    return false;
  plan.input = input.plan(w, plan.grid.threads);
  plan.input.channel_bytes = plan.input.tap_bytes;
  plan.channels = taps, plan.taps = 1, plan.columns_bytes = columns_bytes;
  plan.channel_tiles = plan.tap_tiles = plan.stages = SmallDivider(1);
  plan.steps_of_tap = SmallDivider(taps / step);
  return plan_memory(plan, input, columns_first, buffers, memory);
}

bool plan_weights(ProductPlan& plan, const Product& p, int64_t workspace_bytes) {
  const bool in_order = plan.unfolded ? p.at.tap == 1 && p.at.channel == p.taps
                                      : p.at.channel == 1 && p.taps == 1 && p.phases == 1;
  const int64_t alignment = std::gcd(std::gcd(p.at.origin, p.at.out), p.channels * p.taps);
  const int piece = in_order && piece_bytes(alignment, p.element_bytes) == kVectorBytes
                        ? kVectorBytes
                        : p.element_bytes;
  const int columns = kShapes[plan.shape].columns,
            pieces = plan.channels * plan.taps * p.element_bytes / piece;
  plan.columns_adjacent = piece != kVectorBytes && p.at.out < p.at.channel;
  plan.weights = plan.columns_adjacent ? plan_copy(piece, pieces, columns, plan.grid.threads)
                                       : plan_copy(piece, columns, pieces, plan.grid.threads);

  const bool direct = p.weight.type == p.type;
  const int64_t stages = plan.stages.divisor(),
                gathered = ceil_div(plan.items, plan.grid.blocks) * stages * columns * pieces;
  const double bytes = 1.0 * (p.weight.group_stride ? p.groups : 1) * p.sets *
                       plan.column_tiles.divisor() * stages * plan.columns_bytes;
  const int64_t most_gathered = piece == 2 ? kGatheredHalves : kGatheredWeights;
  if ((!direct || gathered > most_gathered) && bytes <= least(workspace_bytes, kMaxCount))
    plan.packed_bytes = bytes;
  return direct || plan.packed_bytes;
}

// Columns follow y's order: phases within outs, or with channels last outs within phases.
void plan_results(ProductPlan& plan, const Product& p) {
  const bool last = p.y.channels_last(), whole = p.out_stride == 1;
  plan.inner_columns = SmallDivider(last ? p.outs : p.phases);
  plan.row_bits = ceil_log2(plan.rows);
  plan.inner_bits = least(std::countr_zero<uint64_t>(p.phases), plan.chunk_bits);
  const bool in_fours =
      whole || (p.phases % 4 == 0 && p.out_stride % 4 == 0 && p.out_offset % 4 == 0);
  plan.vector_results = last ? p.outs % 4 == 0 : in_fours && p.y.length % 4 == 0;
  plan.plain_results = p.phases == 1 << plan.inner_bits;
}

std::optional<ProductPlan> plan_choice(const Product& p, Choice choice, int64_t workspace_bytes,
                                       int shared_bytes) {
  const int64_t items = items_of(p, choice);
  if (items > kMaxCount / (p.channels * p.taps / 64 + 1)) return {};
  ProductPlan plan{};
  plan.shape = choice.shape, plan.split_bits = choice.split_bits, plan.rows = choice.rows();
  plan.items = items, plan.advance = plan.rows - overlap_of(p);
  plan.grid.blocks = least<int64_t>(items, kNominalMultiprocessors * choice.blocks);
  plan.grid.threads = choice.teams * kTeamThreads;

  const int64_t memory = block_bytes(choice.blocks, shared_bytes) - kColumnTableBytes;
  const bool columns_first = !p.fold && (p.y.channels_last() || p.phases % 4 == 0);
  const auto plan_depth = [&](int buffers) {
    plan.depth = most(buffers, 2);
    plan.unfolded = plan.overlaid = plan_overlaid(plan, p, columns_first, buffers, memory);
    if (plan.overlaid) return true;
    plan.unfolded = p.channels <= kMostUnfolded && p.taps > 1;
    if (!plan.unfolded && plan_stage(plan, p, columns_first, buffers, memory)) return true;
    plan.unfolded = true;
    if (!plan_stage(plan, unfold(p), columns_first, buffers, memory)) return false;
    plan.input.copy =
        plan_copy(p.element_bytes, plan.channels, plan.input.windows, plan.grid.threads);
    return true;
  };
  const bool at_once = items == plan.grid.blocks && plan_depth(1) && plan.stages.divisor() == 1;
  if (!at_once && !plan_depth(kProductDepth)) return {};

  plan.table_offset = plan.grid.shared_bytes, plan.grid.shared_bytes += kColumnTableBytes;
  plan.column_tiles = SmallDivider(ceil_div(p.outs * p.phases, kShapes[plan.shape].columns));
  plan.window_tiles = SmallDivider(ceil_div(p.count, plan.advance));
  plan.sets = SmallDivider(p.sets), plan.batch = SmallDivider(p.batch),
  plan.blocks = SmallDivider(plan.grid.blocks);
  plan.terms = SmallDivider(plan.unfolded ? p.taps : plan.channels);
  plan_results(plan, p);
  if (!plan_weights(plan, p, workspace_bytes)) return {};
  return plan;
}

}  // namespace

// Narrower tiles pad the weights less and need less shared memory, and any tile is far faster than
// the general kernel.
std::optional<ProductPlan> plan_product(const Product& p, int64_t workspace_bytes,
                                        int shared_bytes) {
  if (!suits_tensor_cores(p) || p.at.set > kMaxCount) return {};
  for (int shapes = p.fold ? 1 : std::size(kShapes); shapes > 0;) {
    const Choice choice = choose(p, shapes, shared_bytes);
    if (const auto plan = plan_choice(p, choice, workspace_bytes, shared_bytes)) return plan;
    shapes = choice.shape;
  }
  return {};
}

// Room for the weights, or for their transpose, with all the padding that tiles are likely to add.
// That is most for the fewest weights.
int64_t product_workspace_bytes(int64_t sets, int64_t outs, int64_t channels, int64_t taps,
                                int element_bytes) {
  constexpr double kMostSlack = 4 << 20;
  const double bytes =
      2.0 * sets * round_up(outs, 16) *
      (1.0 * round_up(channels, 16) * taps * element_bytes + device::kPanelLineBytes);
  return least<double>(bytes + least(3 * bytes, kMostSlack), kMaxCount);
}

}  // namespace jax_ops::dense
