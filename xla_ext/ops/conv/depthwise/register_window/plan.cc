#include "ops/conv/depthwise/register_window/plan.h"

#include <algorithm>
#include <span>

#include "ops/conv/depthwise/common/work.h"

namespace jax_ops::depthwise::register_window {

namespace {

// A run is about this many widths, of which it reads one again, unless that leaves the GPU idle.
constexpr int64_t kForwardRunWidths = 6, kWideForwardRunWidths = 8, kFusedForwardRunWidths = 12;
constexpr int64_t kBackwardRunWidths = 64;
constexpr int64_t kBlockSteps = 64;
constexpr int64_t kRunSetupSteps = 8;
constexpr int64_t kMostLanes = 32;
// With channels first, the phases of the dilation must fill a sector.
constexpr int64_t kLeastPhaseBytes = 32;

// With few waves of threads, a last wave that is nearly empty costs more than a run's length does.
int64_t count_runs(int64_t steps, int64_t usual, int64_t overhead, int64_t walkers,
                   int64_t resident) {
  constexpr int64_t kFewWaves = 5;
  const int64_t wanted = most(ceil_div(steps, usual), resident / walkers);
  if (wanted * walkers > kFewWaves * resident) return wanted;
  const auto cost = [&](int64_t runs) {
    return ceil_div(runs * walkers, resident) * (ceil_div(steps, runs) + overhead);
  };
  int64_t best = wanted;
  for (int64_t waves = ceil_div(wanted * walkers, 2 * resident); waves <= kFewWaves; ++waves) {
    const int64_t runs = waves * resident / walkers;
    if (runs > 0 && cost(runs) < cost(best)) best = runs;
  }
  return best;
}

bool serves_channels(const TileShape& shape, const Convolution& conv) {
  if (!conv.channels_last) return shape.channels == 1;
  if (shape.counts == TileShape::kOdd) return conv.channels % 2 != 0;
  return shape.counts == TileShape::kMultiples && conv.channels % shape.channels == 0;
}

// `scatters` is for the backward walk, which also covers inputs that no window ends on.
std::optional<Plan> plan_walk(const Problem& conv, std::span<const TileShape> shapes,
                              bool scatters) {
  if (!is_plain(conv) || conv.stride != 1) return {};
  if (!conv.channels_last && conv.dilation * conv.element_bytes < kLeastPhaseBytes) return {};
  // The walk counts positions and channels in 32 bits.
  const int64_t farthest =
      most(conv.length, conv.out_length) + std::abs(conv.pad) + 256 * conv.dilation;
  if (farthest > kMaxInt / 2 || conv.channels > kMaxInt) return {};
  // With an odd number of channels, adjacent blocks write parts of the same sectors. Short runs
  // keep them abreast, and are then the fastest way through a row of any length.
  const auto keeps_abreast = [&](const TileShape& s) {
    return conv.channels_last && s.counts == TileShape::kOdd;
  };
  const auto shape = std::ranges::find_if(shapes, [&](const TileShape& s) {
    return s.min_width <= conv.width && conv.width <= s.history + 1 && serves_channels(s, conv) &&
           (ceil_div(conv.out_length, conv.dilation) <= s.max_steps || keeps_abreast(s));
  });
  if (shape == std::end(shapes)) return {};

  Plan plan{};
  plan.shape = shape - shapes.begin();
  const int64_t columns = conv.channels / shape->channels;
  // A thread stages the bias of one channel.
  const int64_t most_lanes = least<int64_t>(kMostLanes, kBlockThreads / shape->channels);
  plan.lane_bits = conv.channels_last ? ceil_log2(least(columns, most_lanes)) : 0;
  const int64_t lanes = 1 << plan.lane_bits, tiles = ceil_div(columns, lanes);

  // Positions are those of a window's last input.
  const int64_t first = conv.reach() - conv.pad;
  plan.origin = scatters ? least<int64_t>(first, 0) : first;
  plan.end = scatters ? most(first + conv.out_length, conv.length) : first + conv.out_length;
  const int64_t extent = plan.end - plan.origin, steps = ceil_div(extent, conv.dilation);
  if (is_mostly_gap(conv, extent)) return {};
  const int64_t phases = conv.has_state ? conv.dilation : least(conv.dilation, extent);

  const int64_t walkers = conv.instances * conv.batch * phases * tiles * lanes;
  const int64_t resident = conv.gpu.multiprocessors * shape->min_blocks * kBlockThreads;
  const int64_t widths = conv.is_backward() && !keeps_abreast(*shape) ? kBackwardRunWidths
                         : conv.is_fused()                            ? kFusedForwardRunWidths
                         : shape->history > 16                        ? kWideForwardRunWidths
                                                                      : kForwardRunWidths;
  const int64_t runs = count_runs(steps, most<int64_t>(conv.width, 4) * widths,
                                  shape->history + kRunSetupSteps, walkers, resident);
  plan.run = round_up(most<int64_t>(ceil_div(steps, runs), shape->history / 2), shape->steps);
  plan.runs = SmallDivider(ceil_div(steps, plan.run));
  if (conv.batch > kMaxInt / 2 / phases / plan.runs.divisor()) return {};
  plan.items = conv.batch * phases * plan.runs.divisor();

  const int64_t rows = kBlockThreads / lanes;
  int64_t blocks = ceil_div(plan.items, rows);
  if (conv.is_backward()) {
    // Short runs come several to a thread, or adding up the block's sums would outweigh them.
    const int64_t waves = conv.instances * tiles * blocks * kBlockThreads / resident;
    const int64_t each = least(kBlockSteps / plan.run, waves / 2);
    blocks = ceil_div(blocks, most(ceil_div(blocks, conv.max_parts), each));
  }

  plan.deal(conv, tiles, blocks);
  plan.phases = SmallDivider(phases);
  plan.dilation = SmallDivider(conv.dilation);
  plan.first_window = first;
  plan.step_bytes = conv.dilation * (conv.channels_last ? conv.channels : 1) * conv.element_bytes;
  plan.width = SmallDivider(conv.width);

  const int64_t weights = (conv.width + 1) * (lanes + 1),
                sums = (conv.width + 1) * lanes * (kBlockThreads / kWarp);
  const int floats = most(weights, conv.is_backward() ? sums : 0) * shape->channels;
  plan.grid.threads = kBlockThreads, plan.grid.shared_bytes = floats * sizeof(float);
  return plan;
}

// The bias's gradient needs every dy to lie in some window of the mirrored convolution.
bool can_mirror(const Problem& conv) {
  return conv.pass == Pass::kBackward && conv.is_regular() && conv.pad <= conv.reach() &&
         conv.out_length <= conv.pad + conv.length && conv.dilation <= conv.length;
}

std::span<const FusedShape> fused_shapes(const Problem& conv) {
  if (conv.is_backward()) return kFusedBackwardShapes;
  return kFusedFpropShapes;
}

void list_fused(const Problem& conv, Emit<Plan> emit) {
  const Fusion& fusion = conv.fusion;
  if (!conv.channels_last || fusion.widest > kMaxInt / conv.dilation / conv.element_bytes) return;
  const int index = fusion.has_prologue() || fusion.has_gate;
  const TileShape& shape = fused_shapes(conv)[index];
  auto plan = plan_walk(conv, {&shape, 1}, conv.is_backward());
  if (!plan || fusion.alignment % shape.channels) return;
  plan->shape = index;
  plan->grid.shared_bytes =
      most<int>(plan->grid.shared_bytes, 2 * shape.channels * kBlockThreads * sizeof(float));
  emit(*plan);
}

}  // namespace

void Family::candidates(const Problem& conv, Emit<Plan> emit) {
  if (conv.is_fused()) return list_fused(conv, emit);
  auto plan = conv.is_backward() ? plan_walk(conv, kBackwardShapes, true)
                                 : plan_walk(conv, kFpropShapes, false);
  if (plan) emit(*plan);
  if (can_mirror(conv) && (plan = plan_walk(mirrored(conv), kMirroredShapes, false)))
    plan->is_mirrored = true, emit(*plan);
}

Traits Family::traits(const Plan& plan) {
  return {plan.is_mirrored ? "mirrored" : "plain", {{{"tile", plan.shape}}}};
}

Work Family::work(const Problem& conv, const Plan& plan, const Rates& k) {
  const TileShape& shape = conv.is_fused()      ? fused_shapes(conv)[plan.shape]
                           : plan.is_mirrored   ? kMirroredShapes[plan.shape]
                           : conv.is_backward() ? kBackwardShapes[plan.shape]
                                                : kFpropShapes[plan.shape];
  const double slots =
      1.0 * kBlockThreads * shape.channels * (plan.run + shape.history) *
      ceil_div(plan.items, int64_t{plan.parts} * (kBlockThreads >> plan.lane_bits));
  const KernelRates& rates = plan.is_mirrored ? k.mirrored : conv.channels_last ? k.last : k.first;
  return work_of(conv, rates, plan, slots, conv.width,
                 1.0 / shape.channels + (plan.is_mirrored && !conv.channels_last));
}

}  // namespace jax_ops::depthwise::register_window
