#include "ops/conv/dense/common/sizing.h"
#include "ops/conv/dense/multistage/plan.h"

namespace jax_ops::dense::multistage {
namespace {

constexpr int64_t kDepth = 2;
// With channels last, a stage takes this much of each position before it takes more taps, and
// twice as much if they share no positions.
constexpr int64_t kPositionBytes = 64;
// Unfolding copies each element by itself for every tap, which only this few channels repay.
constexpr int64_t kMostUnfolded = 4;
constexpr int kMostSharingBlocks = 2;  // of a multiprocessor

struct Choice {
  int shape, warpgroups, slice_bits, blocks;  // of a multiprocessor
  int splits;                                 // of an item, at most
  bool packs;

  int rows() const { return kTileRows * kShapes[shape].tiles * warpgroups >> slice_bits; }
};

// Folded tiles overlap, by whole vectors.
int64_t overlap_of(const Fprop& p) { return round_up((p.outs - 1) * p.fold, 8); }

int64_t column_tiles_of(const Fprop& p, int shape) {
  return ceil_div(p.outs * (p.phases - p.short_phases), kShapes[shape].columns) +
         ceil_div(p.outs * p.short_phases, kShapes[shape].columns);
}

int64_t items_of(const Fprop& p, Choice choice) {
  return p.instances * p.batch * p.groups * ceil_div(p.count, choice.rows() - overlap_of(p)) *
         column_tiles_of(p, choice.shape);
}

// The windows as a stage sees them once they are unfolded.
Windows unfold(Windows w) {
  w.channels *= w.taps;
  w.taps = w.stride = w.x.position_stride = w.x.length = 1;
  return w;
}

// Takes as many taps as fit, and then as many channels, but leaves a stage for each of `splits`.
bool plan_stage(FpropPlan& plan, const Windows& w, bool columns_first, int buffers, int64_t memory,
                int splits) {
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
  const int64_t bytes = kPositionBytes << (input(step, w.taps).segments > 1);
  const int64_t wanted = steps == 3 ? 3 : balanced(steps, bytes / kStepBytes);
  const int64_t fewest = w.x.channels_last() && fits(wanted * step, 1) ? wanted : 1;
  const int64_t most_taps =
      largest(least(w.taps, memory), [&](int64_t n) { return fits(fewest * step, n); });
  if (most_taps == 0) return false;
  const int64_t taps = balanced(w.taps, most_taps);
  const int64_t most_steps = largest(least(ceil_div(steps, splits), memory),
                                     [&](int64_t n) { return fits(n * step, taps); });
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
bool plan_overlaid(FpropPlan& plan, const Windows& w, bool columns_first, int buffers,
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

bool plan_weights(FpropPlan& plan, const Fprop& p, bool packs, int64_t workspace_bytes) {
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
  if (!packs) return p.weight.type == p.type;

  const double bytes = 1.0 * (p.weight.instance_stride ? p.instances : 1) * p.groups *
                       plan.column_tiles.divisor() * plan.stages.divisor() * plan.columns_bytes;
  if (bytes > least(workspace_bytes, kMaxCount)) return false;
  plan.packed_bytes = bytes;
  return true;
}

// Each kind of column has a multiple of this many phases.
int64_t common_phases(const Fprop& p) { return std::gcd(p.phases, p.short_phases); }

void plan_stores(FpropPlan& plan, const Fprop& p) {
  const int64_t phases = common_phases(p);
  plan.inner_bits = least(std::countr_zero<uint64_t>(phases), plan.chunk_bits);
  const bool in_fours =
      p.out_stride == 1 || (phases % 4 == 0 && p.out_stride % 4 == 0 && p.out_offset % 4 == 0);
  plan.vector_stores = p.y.channels_last() ? p.outs % 4 == 0 : in_fours && p.y.length % 4 == 0;
  plan.plain_stores = most(p.phases - p.short_phases, p.short_phases) == 1 << plan.inner_bits;

  const bool last = p.y.channels_last();
  const int bits = last ? plan.chunk_bits : ceil_log2(plan.rows) + plan.inner_bits;
  const int lines = most(plan.grid.threads * (plan.vector_stores ? 4 : 1) >> bits, 1),
            step = last ? lines : lines << plan.inner_bits;
  const int64_t row_stride = p.out_stride * p.y.position_stride;
  plan.stores = {bits,       (1 << bits) - 1,
                 step,       step * (last ? plan.row_pitch : plan.column_pitch),
                 row_stride, lines * (last ? row_stride : p.y.channel_stride)};
}

// Shares each item's stages between blocks, if the workspace has room for their sums.
bool plan_splits(FpropPlan& plan, int64_t workspace_bytes) {
  const int splits = ceil_div(plan.stages.divisor(), plan.split_stages);
  plan.splits = SmallDivider(splits);
  if (splits == 1) return true;
  plan.grid.blocks = plan.items * splits;
  const int64_t sums = (plan.rows << plan.slice_bits) * kShapes[plan.shape].columns;
  return plan.items * int{sizeof(int)} <= kCounterBytes &&
         plan.packed_bytes + kCounterBytes + plan.grid.blocks * sums * int{sizeof(float)} <=
             workspace_bytes;
}

std::optional<FpropPlan> plan_choice(const Fprop& p, Choice choice, int64_t workspace_bytes,
                                     Gpu gpu) {
  const int64_t items = items_of(p, choice);
  if (items > kMaxCount / (p.channels * p.taps / 64 + 1)) return {};
  FpropPlan plan{};
  plan.shape = choice.shape, plan.slice_bits = choice.slice_bits, plan.rows = choice.rows();
  plan.items = items, plan.advance = plan.rows - overlap_of(p);
  plan.grid.blocks = least<int64_t>(items, gpu.multiprocessors * choice.blocks);
  plan.grid.threads = choice.warpgroups * kWarpgroupThreads;

  const int64_t memory = block_bytes(choice.blocks, gpu.shared_bytes) - kColumnTableBytes;
  const bool columns_first = !p.fold && (p.y.channels_last() || common_phases(p) % 4 == 0);
  const auto plan_depth = [&](int buffers) {
    plan.depth = most(buffers, 2);
    plan.unfolded = plan.overlaid = plan_overlaid(plan, p, columns_first, buffers, memory);
    if (plan.overlaid) return true;
    plan.unfolded = p.channels <= kMostUnfolded && p.taps > 1;
    if (!plan.unfolded && plan_stage(plan, p, columns_first, buffers, memory, choice.splits))
      return true;
    plan.unfolded = true;
    if (!plan_stage(plan, unfold(p), columns_first, buffers, memory, 1)) return false;
    plan.input.copy =
        plan_copy(p.element_bytes, plan.channels, plan.input.windows, plan.grid.threads);
    return true;
  };
  const bool at_once =
      items == plan.grid.blocks && plan_depth(1) && plan.stages.divisor() <= choice.splits;
  if (!at_once && !plan_depth(kDepth)) return {};
  if (plan.unfolded && p.short_phases) return {};
  plan.split_stages = ceil_div(plan.stages.divisor(), choice.splits);
  // An even number of blocks would keep some to the short phases, and the others to the long.
  if (p.short_phases && items > plan.grid.blocks && plan.grid.blocks % 2 == 0) --plan.grid.blocks;

  plan.table_offset = plan.grid.shared_bytes, plan.grid.shared_bytes += kColumnTableBytes;
  plan.column_tiles = SmallDivider(plan_columns(plan.kinds, p, kShapes[plan.shape].columns));
  plan.window_tiles = SmallDivider(ceil_div(p.count, plan.advance));
  plan.groups = SmallDivider(p.groups), plan.batch = SmallDivider(p.batch),
  plan.blocks = SmallDivider(plan.grid.blocks);
  plan.terms = SmallDivider(plan.unfolded ? p.taps : plan.channels);
  plan_stores(plan, p);
  if (!plan_weights(plan, p, choice.packs, workspace_bytes) || !plan_splits(plan, workspace_bytes))
    return {};
  return plan;
}

// Every way to share out a tile of this shape that neither idles blocks nor starves the GPU.
std::vector<Choice> choices_of(const Fprop& p, int shape, Gpu gpu) {
  std::vector<Choice> choices;
  for (const auto& [warpgroups, slice_bits] :
       {std::pair{4, 0}, {4, 1}, {4, 2}, {2, 0}, {2, 1}, {1, 0}}) {
    for (const int blocks : {1, 2, 3, 4, 6}) {
      if (warpgroups * blocks > kShapes[shape].resident(gpu.is_hopper)) break;
      for (const int splits : {1, 2, 3, 4, 6, 8}) {
        const Choice choice{shape, warpgroups, slice_bits, blocks, splits, true};
        const double filled = 1.0 * items_of(p, choice) * splits / gpu.multiprocessors;
        if (filled <= blocks - 1 || (filled > blocks && warpgroups * blocks < kMaxWarpgroups))
          continue;
        if (splits > 1 && (filled > blocks || blocks > kMostSharingBlocks)) break;
        choices.push_back(choice);
        if (splits == 1) choices.push_back({shape, warpgroups, slice_bits, blocks, splits, false});
      }
    }
  }
  return choices;
}

// Returns whether there are any.
bool list_plans(const Fprop& p, int64_t workspace_bytes, Gpu gpu, Emit<FoldingPlan> emit) {
  if (!suits_tensor_cores(p) || p.at.group > kMaxCount) return false;
  bool found = false;
  for (int shape = 0; shape < (p.fold ? 1 : int{std::size(kShapes)}); ++shape) {
    if (shape > 2 && kShapes[shape].columns >= 2 * round_up(p.outs * p.phases, 16)) break;
    for (const Choice choice : choices_of(p, shape, gpu)) {
      const auto plan = plan_choice(p, choice, workspace_bytes, gpu);
      if (plan) found = true, emit({*plan, p.fold != 0});
    }
  }
  return found;
}

}  // namespace

void FpropFamily::candidates(const Problem& problem, Emit<Plan> emit) {
  if (problem.pass != Pass::kFprop || problem.has_prologue()) return;
  const auto fold = folded(problem.fprop);
  if (!fold || !list_plans(*fold, problem.workspace_bytes, problem.gpu, emit))
    list_plans(problem.fprop, problem.workspace_bytes, problem.gpu, emit);
}

Traits FpropFamily::traits(const Plan& plan) {
  return {"",
          {{{"tile", plan.shape},
            {"rows", plan.rows},
            {"threads", plan.grid.threads},
            {"blocks", plan.grid.blocks},
            {"splits", plan.splits.divisor()},
            {"packs", plan.packed_bytes > 0},
            {"shared", plan.grid.shared_bytes}}}};
}

}  // namespace jax_ops::dense::multistage
