#include <algorithm>

#include "ops/conv/depthwise/common/work.h"
#include "ops/conv/depthwise/sm90_banded/plan.h"

namespace jax_ops::depthwise::sm90_banded {
namespace {

// A tile's elements are counted in 32 bits from its first.
constexpr int64_t kLongestLine = 1 << 22, kLongestRow = 1 << 25, kMostItems = 1 << 29;
// What starting and ending a block costs, in tiles.
constexpr int64_t kBlockTiles = 2, kMostWaves = 8;
constexpr int64_t kLeastReachFirst = 4;  // with channels first

// The share of `items` among blocks with which the last wave of them ends soonest.
int64_t count_parts(int64_t items, int64_t columns, int64_t resident, int64_t max_parts) {
  const auto cost = [&](int64_t parts) {
    return ceil_div(parts * columns, resident) * (ceil_div(items, parts) + kBlockTiles);
  };
  int64_t best = 1;
  for (int64_t waves = 1; waves <= kMostWaves; ++waves) {
    const int64_t parts = clamped(waves * resident / columns, 1, least(items, max_parts));
    if (cost(parts) < cost(best)) best = parts;
  }
  return best;
}

// The padding arrives as zeros, and must stay so.
bool can_fuse(const Problem& conv) {
  const Fusion& fusion = conv.fusion;
  if (fusion.has_gate || fusion.has_residual || fusion.has_split || fusion.widest > kLongestLine)
    return false;
  const bool keeps_zero = fusion.input_activation != Activation::kSigmoid || fusion.has_input_gate;
  return keeps_zero && fusion.input_activation != Activation::kSnake &&
         (!conv.channels_last || fusion.alignment == 8);
}

std::optional<TilePlan> plan_of(const Problem& conv) {
  if (conv.pass == Pass::kStep || conv.element_bytes != 2 || conv.stride != 1 ||
      conv.channels != conv.out_channels)
    return {};
  if (!conv.is_regular() || conv.batch == 0 || conv.length == 0) return {};
  if (is_causal(conv) && conv.width <= kSameBitsWidth) return {};
  // The others tie on so short a window, and are faster once the arrays are far larger than L2.
  if (!conv.channels_last && conv.reach() < kLeastReachFirst && !conv.is_fused()) return {};
  // Sums of float16 numbers cannot reach every weight of another type.
  if (conv.type == Type::kF16 && conv.weight_type != conv.type) return {};
  const int64_t longest = most(conv.length, conv.out_length);
  if ((conv.channels_last ? conv.channels : conv.length | conv.out_length) % 8) return {};
  if (conv.channels > kLongestLine || longest > (conv.channels_last ? kMostItems : kLongestRow))
    return {};
  if (conv.pad < 0 || conv.pad > conv.reach()) return {};

  const int64_t low = conv.is_backward() ? conv.reach() - conv.pad : conv.pad,
                lead = round_up(low, 8);
  const int* steps =
      std::ranges::lower_bound(kBandSteps, ceil_div(lead - low + conv.reach(), kBandChunk) + 1);
  const int64_t tiles = ceil_div(conv.is_backward() ? longest : conv.out_length, kBandPositions);
  if (steps == std::end(kBandSteps) || conv.batch > kMostItems / tiles) return {};
  if (conv.is_fused() && (steps >= kBandSteps + kFusedShapes || !can_fuse(conv))) return {};

  TilePlan plan{};
  plan.shape = steps - kBandSteps, plan.terms = conv.weight_type == conv.type ? 1 : kBandTerms;
  plan.source_length = conv.is_backward() ? conv.out_length : conv.length;
  plan.length = conv.is_backward() ? conv.length : conv.out_length;
  plan.lead = lead, plan.first_place = conv.is_backward() ? lead + conv.pad : lead - conv.pad;
  plan.dilation = SmallDivider(conv.dilation),
  plan.tap_step = conv.is_backward() ? -conv.dilation : conv.dilation;
  const int64_t channel_tiles = ceil_div(conv.channels, kBandChannels),
                columns = conv.instances * channel_tiles;
  const BandLayout layout{*steps, conv.is_backward()};
  const int shared_bytes = layout.bands_offset() + plan.terms * layout.table() +
                           conv.is_fused() * (1 + conv.is_backward()) * kKeptBytes;
  constexpr int kHalfSharedBytes = 113 * 1024;
  const int blocks = conv.is_backward() || shared_bytes > kHalfSharedBytes ? 1 : 2;
  plan.items = conv.batch * tiles, plan.position_tiles = SmallDivider(tiles);
  plan.deal(conv, channel_tiles,
            count_parts(plan.items, columns, blocks * conv.gpu.multiprocessors,
                        conv.is_backward() ? conv.max_parts : plan.items));
  plan.grid.threads = kBandThreads, plan.grid.shared_bytes = shared_bytes;
  return plan;
}

}  // namespace

void Family::candidates(const Problem& conv, Emit<Plan> emit) {
  if (const auto plan = plan_of(conv))
    emit(*plan);
  else if (const auto other = plan_long(conv))
    emit(*other);
}

Traits Family::traits(const Plan& plan) {
  const auto* own = std::get_if<TilePlan>(&plan);
  return own ? Traits{"", {{{"tile", own->shape}}}} : Traits{"long"};
}

Work Family::work(const Problem& conv, const Plan& either, const Rates& k) {
  if (const auto* other = std::get_if<LongPlan>(&either)) return work_of(conv, *other, k);
  const TilePlan& plan = std::get<TilePlan>(either);
  const double slots = 1.0 * ceil_div(plan.items, plan.parts) * kBandChannels * kBandPositions;
  const int steps = kBandSteps[plan.shape];
  return depthwise::work_of(conv, conv.channels_last ? k.last : k.first, plan, slots, steps,
                            steps * (plan.terms - 1));
}

}  // namespace jax_ops::depthwise::sm90_banded
