#include "ops/conv/depthwise/general/plan.h"

namespace jax_ops::depthwise::general {

namespace {

constexpr int64_t kGeneralBlocks = 4096;
constexpr int64_t kMirroredBlocks = 4;  // of a multiprocessor
constexpr int64_t kStagedBytes = 36864;

// Returns how many there are, before and behind the inner tiles.
int64_t place_outer_tiles(Plan& plan, const Convolution& conv, int64_t tile) {
  const auto windows_before = [&](int64_t position) {
    return least(ceil_div(most<int64_t>(position + conv.pad, 0), conv.stride), conv.out_length);
  };
  plan.outer_step = most(tile, conv.stride);
  const auto tiles_for = [&](int64_t windows) {
    return windows ? (windows - 1) * conv.stride / plan.outer_step + 1 : 0;
  };
  const int64_t before = windows_before(plan.origin),
                inside = windows_before(plan.origin + plan.inner_tiles * tile);
  // The last tile of the head ends on its last window's start, and so short of the inner tiles.
  plan.head_tiles = tiles_for(before);
  plan.head =
      (before - 1) * conv.stride - conv.pad + 1 - tile - (plan.head_tiles - 1) * plan.outer_step;
  plan.tail = inside * conv.stride - conv.pad;
  return plan.head_tiles + tiles_for(conv.out_length - inside);
}

std::optional<Plan> plan_of(const Problem& conv, Plan::Kernel kernel) {
  Plan plan{.kernel = kernel};
  const bool stages = conv.is_backward() && kernel == Plan::kPlain;
  // Backward tiles the inputs and the state, and takes in the windows that begin near them.
  const int64_t last_window = (conv.out_length - 1) * conv.stride - conv.pad;
  int64_t end = conv.is_backward() ? conv.length : conv.out_length;
  if (stages) {
    if (conv.has_state || !is_mostly_gap(conv, conv.pad))
      plan.origin = least<int64_t>(-conv.pad, 0);
    if (!is_mostly_gap(conv, last_window)) end = most(end, last_window + 1);
  }
  const int64_t extent = most<int64_t>(end - plan.origin, 1);
  const int64_t channels = conv.is_backward() ? conv.channels : conv.out_channels;

  constexpr int kBits = ceil_log2(kBlockThreads);
  const int for_positions = least(ceil_log2(ceil_div(extent, kPositions)), kBits);
  const int for_channels = least(ceil_log2(channels), kBits);
  plan.channel_bits = most(conv.channels_last ? least(for_channels, ceil_log2(kWarp)) : 0,
                           least(kBits - for_positions, for_channels));
  plan.position_bits = kBits - plan.channel_bits;
  const int64_t tile_channels = 1 << plan.channel_bits, tile = kPositions << plan.position_bits;
  const int64_t channel_tiles = ceil_div(channels, tile_channels);
  plan.inner_tiles = ceil_div(extent, tile);
  plan.position_tiles =
      Divider(plan.inner_tiles + (stages ? place_outer_tiles(plan, conv, tile) : 0));
  plan.items = conv.batch * plan.position_tiles.divisor();
  plan.parts = plan.items;
  plan.multiplier = Divider(conv.out_channels / conv.channels);
  plan.stride = Divider(conv.stride);
  plan.small_stride = SmallDivider(conv.stride);

  int values = 0;
  if (conv.is_backward()) {
    const int64_t wanted =
        ceil_div(stages ? kGeneralBlocks : kMirroredBlocks * conv.gpu.multiprocessors,
                 conv.instances * channel_tiles);
    plan.parts = clamped(plan.items, 1, least(wanted, conv.max_parts));
    values = (kSummedTaps + 1) * kBlockThreads;
  }
  if (stages) {
    const int64_t room = kStagedBytes / accumulator_bytes(conv.type) / tile_channels;
    plan.staged_taps = least((room - tile) / conv.dilation + 1, conv.width);
    plan.staged_length = ceil_div(tile + (plan.staged_taps - 1) * conv.dilation, conv.stride);
    values += (plan.staged_length | 1) * tile_channels;
  }
  if (channel_tiles > kMaxInt || plan.parts > kMaxInt) return {};
  plan.channel_tiles = SmallDivider(channel_tiles);
  plan.blocks_per_tile = SmallDivider(plan.parts);
  plan.grid = {conv.instances * plan.parts * channel_tiles, kBlockThreads,
               values * accumulator_bytes(conv.type)};
  return plan;
}

// The bias's gradient takes each dy from the thread that has x at the same position.
bool can_mirror(const Problem& conv) {
  return conv.is_backward() && conv.is_regular() && conv.type == Type::kF64 && conv.stride == 1 &&
         conv.channels == conv.out_channels && conv.width <= kSummedTaps &&
         conv.out_length <= conv.length;
}

}  // namespace

void Family::candidates(const Problem& conv, Emit<Plan> emit) {
  if (conv.pass == Pass::kStep) return;
  if (conv.is_backward() && conv.is_bare && !conv.is_fused() && conv.length > 0 &&
      least(conv.stride, conv.width) > kMaxTiledStride)
    return emit({.kernel = Plan::kLongStride, .parts = conv.max_parts});
  for (const Plan::Kernel kernel : {Plan::kMirrored, Plan::kPlain}) {
    if (kernel == Plan::kMirrored && !can_mirror(conv)) continue;
    if (const auto plan = plan_of(conv, kernel)) emit(*plan);
  }
}

Traits Family::traits(const Plan& plan) {
  return {std::array{"plain", "mirrored", "long_stride"}[plan.kernel]};
}

Work Family::work(const Problem&, const Plan&, const Rates&) { return kLastResort; }

}  // namespace jax_ops::depthwise::general
