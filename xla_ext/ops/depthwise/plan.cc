#include "ops/depthwise/plan.h"

#include <algorithm>
#include <span>

#include "base/slabs.h"

namespace jax_ops::depthwise {
namespace {

// A run is about this many widths, of which it reads one again, unless that leaves the GPU idle.
constexpr int64_t kForwardRunWidths = 6, kWideForwardRunWidths = 8;
constexpr int64_t kBackwardRunWidths = 64;
constexpr int64_t kBlockSteps = 64;
constexpr int64_t kRunSetupSteps = 8;
constexpr int64_t kWalkLanes = 32;
// With channels first, the phases of the dilation must fill a sector.
constexpr int64_t kWalkedPhaseBytes = 32;

constexpr int64_t kForwardWarps = 4;
constexpr int64_t kBackwardWarps = 4;
constexpr int64_t kForwardPassBytes = 16;  // of one element from each of a warp's passes
constexpr int64_t kBackwardPasses = 16;
// Work is spread more thinly until the grid has this many warps.
constexpr int64_t kBusyWarps = 4224;

constexpr int64_t kCausalForwardWarps = 2;

constexpr int64_t kSpacedForwardVectors = 8;  // of a thread
constexpr int64_t kSpacedBackwardVectors = 16;

// With more taps, arithmetic hides the loads, and prefetches only add to it.
constexpr int64_t kPrefetchedWidth = 9;

constexpr int64_t kShortRowBytes = 128;
constexpr int64_t kShortTileBytes = 12288;  // of one array
constexpr int64_t kShortBlocks = 2112;

constexpr int64_t kGeneralBlocks = 4096;
constexpr int64_t kMirroredBlocks = 4 * kNominalMultiprocessors;
constexpr int64_t kStagedBytes = 36864;

// A part of a parameter gradient covers at least this many positions.
constexpr int64_t kSmallestPart = 64;

constexpr int64_t kMaxInt = INT32_MAX / 2;

bool is_plain(const Convolution& conv) {
  return conv.type != Type::kF64 && conv.channels == conv.out_channels && conv.batch > 0 &&
         conv.length > 0 && conv.out_length > 0;
}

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

bool serves_channels(const WalkShape& shape, const Convolution& conv) {
  if (!conv.channels_last) return shape.channels == 1;
  if (shape.counts == WalkShape::kOdd) return conv.channels % 2 != 0;
  return shape.counts == WalkShape::kMultiples && conv.channels % shape.channels == 0;
}

// `scatters` is for the backward walk, which also covers inputs that no window ends on.
std::optional<WalkPlan> plan_walk(const Convolution& conv, const Request& request,
                                  std::span<const WalkShape> shapes, bool scatters) {
  if (!is_plain(conv) || conv.stride != 1) return {};
  if (!conv.channels_last && conv.dilation * conv.element_bytes < kWalkedPhaseBytes) return {};
  // The walk counts positions and channels in 32 bits.
  const int64_t farthest =
      most(conv.length, conv.out_length) + std::abs(conv.pad) + 256 * conv.dilation;
  if (farthest > kMaxInt / 2 || conv.channels > kMaxInt) return {};
  // With an odd number of channels, adjacent blocks write parts of the same sectors. Short runs
  // keep them abreast, and are then the fastest way through a row of any length.
  const auto keeps_abreast = [&](const WalkShape& s) {
    return conv.channels_last && s.counts == WalkShape::kOdd;
  };
  const auto shape = std::ranges::find_if(shapes, [&](const WalkShape& s) {
    return s.min_width <= conv.width && conv.width <= s.history + 1 && serves_channels(s, conv) &&
           (ceil_div(conv.out_length, conv.dilation) <= s.max_steps || keeps_abreast(s));
  });
  if (shape == std::end(shapes)) return {};

  WalkPlan plan{};
  plan.shape = shape - shapes.begin();
  const int64_t columns = conv.channels / shape->channels;
  // A thread stages the bias of one channel.
  const int64_t most_lanes = least<int64_t>(kWalkLanes, kWalkThreads / shape->channels);
  plan.lane_bits = conv.channels_last ? ceil_log2(least(columns, most_lanes)) : 0;
  const int64_t lanes = 1 << plan.lane_bits, tiles = ceil_div(columns, lanes);

  // Positions are those of a window's last input.
  const int64_t first = conv.reach() - conv.pad;
  plan.origin = scatters ? least<int64_t>(first, 0) : first;
  plan.end = scatters ? most(first + conv.out_length, conv.length) : first + conv.out_length;
  const int64_t extent = plan.end - plan.origin, steps = ceil_div(extent, conv.dilation);
  if (is_mostly_gap(conv, extent)) return {};
  const int64_t phases = request.has_state ? conv.dilation : least(conv.dilation, extent);

  const int64_t walkers = conv.groups * conv.batch * phases * tiles * lanes;
  const int64_t resident = kNominalMultiprocessors * shape->min_blocks * kWalkThreads;
  const int64_t widths = request.backward && !keeps_abreast(*shape) ? kBackwardRunWidths
                         : shape->history > 16                      ? kWideForwardRunWidths
                                                                    : kForwardRunWidths;
  const int64_t runs = count_runs(steps, most<int64_t>(conv.width, 4) * widths,
                                  shape->history + kRunSetupSteps, walkers, resident);
  plan.run = round_up(most<int64_t>(ceil_div(steps, runs), shape->history / 2), shape->steps);
  plan.runs = SmallDivider(ceil_div(steps, plan.run));
  if (conv.batch > kMaxInt / 2 / phases / plan.runs.divisor()) return {};
  plan.items = conv.batch * phases * plan.runs.divisor();

  const int64_t rows = kWalkThreads / lanes;
  int64_t blocks = ceil_div(plan.items, rows);
  if (request.backward) {
    // Short runs come several to a thread, or adding up the block's sums would outweigh them.
    const int64_t waves = conv.groups * tiles * blocks * kWalkThreads / resident;
    const int64_t each = least(kBlockSteps / plan.run, waves / 2);
    blocks = ceil_div(blocks, most(ceil_div(blocks, request.max_parts), each));
  }

  plan.parts = blocks;
  plan.channel_tiles = SmallDivider(tiles);
  plan.blocks_per_tile = SmallDivider(blocks);
  plan.phases = SmallDivider(phases);
  plan.dilation = SmallDivider(conv.dilation);
  plan.first_window = first;
  plan.step_bytes = conv.dilation * (conv.channels_last ? conv.channels : 1) * conv.element_bytes;
  plan.width = SmallDivider(conv.width);

  const int64_t weights = (conv.width + 1) * (lanes + 1),
                sums = (conv.width + 1) * lanes * (kWalkThreads / kWarp);
  const int floats = most(weights, request.backward ? sums : 0) * shape->channels;
  plan.grid = {conv.groups * blocks * tiles, kWalkThreads, floats * int{sizeof(float)}};
  return plan;
}

// Shares out each channel's vectors. A thread takes up to about `most_each`, as long as that leaves
// `waves` times the warps that keep the GPU busy.
std::optional<SpacedPlan> deal_vectors(const Convolution& conv, const Request& request,
                                       int64_t most_each, int64_t waves = 2) {
  const int64_t in_row = (request.backward ? conv.length : conv.out_length) * conv.element_bytes /
                         kVectorBytes,
                vectors = conv.batch * in_row;
  if (vectors > kMaxInt / 2 || conv.channels > kMaxInt) return {};
  const int64_t channels = conv.groups * conv.channels;
  const int64_t each = clamped(vectors * channels / (waves * kBusyWarps * kWarp), 1, most_each);
  const int64_t blocks =
      clamped(vectors / (each * kSpacedThreads), 1, request.backward ? request.max_parts : kMaxInt);
  const int64_t per_block = round_up(ceil_div(vectors, blocks), kSpacedThreads),
                parts = ceil_div(vectors, per_block);
  return SpacedPlan{{channels * parts, kSpacedThreads},
                    int(vectors),
                    int(per_block),
                    parts,
                    SmallDivider(in_row),
                    SmallDivider(conv.channels),
                    SmallDivider(parts)};
}

// Returns how many there are, before and behind the inner tiles.
int64_t place_outer_tiles(GeneralPlan& plan, const Convolution& conv, int64_t tile) {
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

}  // namespace

std::optional<WalkPlan> plan_walk(const Convolution& conv, const Request& request) {
  if (request.backward) return plan_walk(conv, request, kWalkBackward, true);
  return plan_walk(conv, request, kWalkForward, false);
}

std::optional<MirroredPlan> plan_mirrored(const Convolution& conv, const Request& request) {
  if (conv.activation.kind != Activation::kNone || request.has_state || request.has_taps) return {};
  // The bias's gradient needs every dy to lie in some window of the mirrored convolution.
  if (conv.pad > conv.reach() || conv.out_length > conv.pad + conv.length ||
      conv.dilation > conv.length)
    return {};
  const auto plan = plan_walk(mirrored(conv), request, kWalkMirrored, false);
  return plan ? std::optional(MirroredPlan{*plan}) : std::nullopt;
}

std::optional<SlidePlan> plan_slide(const Convolution& conv, const Request& request) {
  if (conv.channels_last || !is_plain(conv) || (conv.dilation != 1 && request.has_taps)) return {};
  // Input and output rows must begin at the same place in their vectors.
  if ((conv.length - conv.out_length * conv.stride) % kSpan != 0) return {};
  if (request.shares_signal && conv.batch * conv.channels * conv.length % kSpan != 0) return {};
  const bool regular = conv.length % kSpan == 0 && !request.has_state && !request.has_taps;
  const SlideShape* shape = std::ranges::find_if(kSlideShapes, [&](const SlideShape& s) {
    return s.stride == conv.stride && conv.pad <= s.left && conv.reach() - conv.pad <= s.right &&
           (s.irregular || regular);
  });
  if (shape == std::end(kSlideShapes)) return {};

  SlidePlan plan{};
  plan.shape = shape - kSlideShapes;
  plan.span = conv.reach() + 1, plan.dilation = SmallDivider(conv.dilation);
  for (int64_t tap = 0; tap < conv.width; ++tap)
    plan.places |= uint64_t{1} << (shape->left - conv.pad + tap * conv.dilation);
  plan.gap = ceil_div(most(shape->left, shape->right), kSpan);
  // The activation's input at the edge of the halo needs a halo of its own.
  const bool recomputes = request.backward && conv.activation.kind != Activation::kNone;
  plan.halo = recomputes ? ceil_div(shape->left + shape->right, kSpan) : plan.gap;
  const int64_t extent = most(conv.length, conv.out_length * conv.stride);
  const int64_t in_row = ceil_div(extent + (conv.length % kSpan ? kSpan - 1 : 0), kSpan);
  // An even count keeps each pass on whole 32-byte sectors.
  const int64_t slots_per_row = round_up(in_row + plan.gap, 2);
  if (extent > kMaxInt || conv.batch > kMaxInt / slots_per_row || conv.channels > kMaxInt)
    return {};
  plan.slots = conv.batch * slots_per_row;
  plan.passes = ceil_div(plan.slots + plan.gap % 2, kWarp - 2 * plan.halo);

  const int64_t channels = conv.groups * conv.channels;
  const int64_t each =
      clamped(plan.passes * channels / kBusyWarps, 1,
              request.backward ? kBackwardPasses : kForwardPassBytes / conv.element_bytes);
  const int64_t warps =
      least(ceil_div(plan.passes, each), request.backward ? kBackwardWarps : kForwardWarps);
  // Rounding down spares a short channel the second kernel.
  int64_t blocks = most<int64_t>(plan.passes / (warps * each), 1);
  if (request.backward) blocks = least(blocks, request.max_parts);
  plan.passes_per_block = round_up(ceil_div(plan.passes, blocks), warps);
  plan.parts = ceil_div(plan.passes, plan.passes_per_block);
  plan.slots_per_row = SmallDivider(slots_per_row);
  plan.channels = SmallDivider(conv.channels);
  plan.blocks_per_channel = SmallDivider(plan.parts);
  const int floats = request.backward ? warps * (shape->left + shape->right + 2) : 0;
  plan.grid = {channels * plan.parts, static_cast<int>(warps * kWarp), floats * int{sizeof(float)}};
  return plan;
}

std::optional<CausalPlan> plan_causal(const Convolution& conv, const Request& request) {
  if (conv.channels_last || !is_plain(conv) || !is_causal(conv)) return {};
  if (conv.dilation != 1 || conv.width > kCausalWidth || conv.length % kSpan != 0) return {};
  const int64_t in_row = conv.length / kSpan, slots = conv.batch * in_row;
  if (slots > kMaxInt / kSpan || conv.channels > kMaxInt / kCausalWidth) return {};
  const int64_t channels = conv.groups * conv.channels;
  int64_t run = kCausalSlots * kWarp, most_warps = kCausalForwardWarps;
  if (request.backward) {
    most_warps = kBackwardWarps;
    run = most(kWarp * clamped(slots * channels / (kBusyWarps * kWarp), 1, kBackwardPasses),
               ceil_div(slots, most_warps * request.max_parts));
    run = round_up(run, in_row <= run ? in_row : kWarp);
  }
  const int64_t runs = ceil_div(slots, run), parts = ceil_div(runs, most_warps);
  constexpr int kSharedBytes = (kCausalWidth + 1) * kCausalThreads / kWarp * sizeof(float);
  return CausalPlan{
      {channels * parts, int(ceil_div(runs, parts) * kWarp), request.backward ? kSharedBytes : 0},
      int(slots),
      int(run),
      conv.channels * conv.length,
      parts,
      SmallDivider(in_row),
      SmallDivider(conv.channels),
      SmallDivider(parts)};
}

std::optional<SpacedPlan> plan_spaced(const Convolution& conv, const Request& request) {
  if (conv.channels_last || !is_plain(conv) || conv.stride != 1 || conv.width > kSpacedWidth)
    return {};
  if (request.has_state || request.has_taps) return {};
  // The bias's gradient takes each dy from the thread that has x at the same position.
  if (request.backward &&
      (conv.activation.kind != Activation::kNone || conv.out_length > conv.length))
    return {};
  const int vector = kVectorBytes / conv.element_bytes;
  for (int64_t distance : {conv.dilation, conv.pad, conv.length, conv.out_length}) {
    if (distance % vector != 0 || std::abs(distance) > kMaxInt / (kSpacedWidth + 2)) return {};
  }
  constexpr int kSharedBytes = (kSpacedWidth + 1) * kSpacedThreads / kWarp * sizeof(float);
  auto plan = deal_vectors(conv, request,
                           request.backward ? kSpacedBackwardVectors : kSpacedForwardVectors);
  if (plan) plan->grid.shared_bytes = kSharedBytes;
  return plan;
}

std::optional<NearPlan> plan_near(const Convolution& conv, const Request& request) {
  if (conv.channels_last || !is_plain(conv) || conv.stride != 1 || conv.element_bytes != 2)
    return {};
  if (request.has_state || request.has_taps) return {};
  if (request.backward && conv.activation.kind != Activation::kNone) return {};
  if (conv.length != conv.out_length || conv.length % kSpan != 0 || conv.length > kMaxInt)
    return {};
  const int64_t farthest = most(conv.pad, conv.reach() - conv.pad);
  const int* reach = std::ranges::lower_bound(kNearReaches, farthest);
  if (reach == std::end(kNearReaches)) return {};
  // With the longer reach, starting and adding up a block's sums is costly enough to want fewer.
  const auto dealt = !request.backward ? deal_vectors(conv, request, kSpacedForwardVectors)
                     : reach == kNearReaches
                         ? deal_vectors(conv, request, kSpacedBackwardVectors)
                         : deal_vectors(conv, request, 2 * kSpacedBackwardVectors, 1);
  if (!dealt) return {};
  NearPlan plan{*dealt,
                int(reach - kNearReaches),
                0,
                conv.width <= kPrefetchedWidth,
                conv.channels * conv.length,
                SmallDivider(least<int64_t>(conv.dilation, kMaxInt))};
  for (int64_t tap = 0; tap < conv.width; ++tap)
    plan.places |= 1 << (*reach - conv.pad + tap * conv.dilation);
  plan.grid.threads = least<int64_t>(round_up(plan.vectors, kWarp), kSpacedThreads);
  if (request.backward)
    plan.grid.shared_bytes = (2 * *reach + 2) * plan.grid.threads * sizeof(float);
  return plan;
}

std::optional<ShortPlan> plan_short(const Convolution& conv, const Request& request) {
  if (conv.channels_last || !is_plain(conv) || conv.stride != 1 || conv.dilation != 1) return {};
  if (request.has_state || request.has_taps) return {};
  if (request.backward && conv.activation.kind != Activation::kNone) return {};
  if (conv.pad > kShortReach || conv.reach() - conv.pad > kShortReach) return {};
  const int64_t length = most(conv.length, conv.out_length);
  if (length * conv.element_bytes > kShortRowBytes) return {};
  // Rows of such a size begin in too few banks.
  if (conv.length * conv.element_bytes % (4 * kVectorBytes) == 0) return {};
  if (conv.batch > kMaxInt / 2 || conv.channels > kMaxInt) return {};

  ShortPlan plan{};
  const int64_t tiles_across = ceil_div(conv.channels, kShortThreads);
  const int64_t channels = ceil_div(conv.channels, tiles_across),
                columns = conv.groups * tiles_across;
  plan.rows = least(kShortThreads / channels, conv.batch);
  const int64_t room = span_room(plan.rows * channels * length, conv.element_bytes);
  const int64_t spans = ceil_div(conv.batch, plan.rows);
  const auto fits = [&](int count) {
    return count * kWarp <= kShortThreads && count * (room - kVectorBytes) <= kShortTileBytes &&
           spans / count * columns >= kShortBlocks;
  };
  while (fits(2 << plan.span_bits)) ++plan.span_bits;
  const int64_t tiles = ceil_div(spans, 1 << plan.span_bits);
  int64_t blocks = ceil_div(kShortBlocks, columns);
  if (request.backward) blocks = least(blocks, request.max_parts);
  plan.parts = ceil_div(tiles, ceil_div(tiles, blocks));
  plan.room = room / conv.element_bytes;
  plan.places = ((1 << conv.width) - 1) << (kShortReach - conv.pad);
  plan.channels = SmallDivider(channels);
  plan.channel_tiles = SmallDivider(tiles_across);
  plan.blocks_per_tile = SmallDivider(plan.parts);
  constexpr int64_t kTotalsBytes = (2 * kShortReach + 2) * kShortThreads * sizeof(float);
  const int64_t buffer = room << plan.span_bits;
  plan.grid = {columns * plan.parts, kShortThreads,
               int(request.backward ? most(3 * buffer, kTotalsBytes) : 2 * buffer)};
  return plan;
}

GeneralPlan plan_general(const Convolution& conv, const Request& request) {
  GeneralPlan plan{};
  // The bias's gradient takes each dy from the thread that has x at the same position.
  plan.mirrored = request.backward && conv.type == Type::kF64 && conv.stride == 1 &&
                  conv.channels == conv.out_channels && conv.width <= kSummedTaps &&
                  conv.out_length <= conv.length && conv.activation.kind == Activation::kNone &&
                  !request.has_state && !request.has_taps;
  const bool stages = request.backward && !plan.mirrored;
  // Backward tiles the inputs and the state, and takes in the windows that begin near them.
  const int64_t last_window = (conv.out_length - 1) * conv.stride - conv.pad;
  int64_t end = request.backward ? conv.length : conv.out_length;
  if (stages) {
    if (request.has_state || !is_mostly_gap(conv, conv.pad))
      plan.origin = least<int64_t>(-conv.pad, 0);
    if (!is_mostly_gap(conv, last_window)) end = most(end, last_window + 1);
  }
  const int64_t extent = most<int64_t>(end - plan.origin, 1);
  const int64_t channels = request.backward ? conv.channels : conv.out_channels;

  constexpr int kBits = ceil_log2(kGeneralThreads);
  const int for_positions = least(ceil_log2(ceil_div(extent, kGeneralPositions)), kBits);
  const int for_channels = least(ceil_log2(channels), kBits);
  plan.channel_bits = most(conv.channels_last ? least(for_channels, ceil_log2(kWarp)) : 0,
                           least(kBits - for_positions, for_channels));
  plan.position_bits = kBits - plan.channel_bits;
  const int64_t tile_channels = 1 << plan.channel_bits,
                tile = kGeneralPositions << plan.position_bits;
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
  if (request.backward) {
    const int64_t wanted =
        ceil_div(stages ? kGeneralBlocks : kMirroredBlocks, conv.groups * channel_tiles);
    plan.parts = clamped(plan.items, 1, least(wanted, request.max_parts));
    values = (kSummedTaps + 1) * kGeneralThreads;
  }
  if (stages) {
    const int64_t room = kStagedBytes / accumulator_bytes(conv.type) / tile_channels;
    plan.staged_taps = least((room - tile) / conv.dilation + 1, conv.width);
    plan.staged_length = ceil_div(tile + (plan.staged_taps - 1) * conv.dilation, conv.stride);
    values += (plan.staged_length | 1) * tile_channels;
  }
  require(channel_tiles <= kMaxInt && plan.parts <= kMaxInt, "the convolution is too large");
  plan.channel_tiles = SmallDivider(channel_tiles);
  plan.blocks_per_tile = SmallDivider(plan.parts);
  plan.grid = {conv.groups * plan.parts * channel_tiles, kGeneralThreads,
               values * accumulator_bytes(conv.type)};
  return plan;
}

int64_t workspace_bytes(int64_t positions, int64_t sums, bool f64) {
  const Type type = f64 ? Type::kF64 : Type::kF32;
  const int64_t parts =
      clamped(positions / kSmallestPart, 1, reduce::parts_that_fit(kMaxWorkspaceBytes, sums, type));
  return sums == 0 ? 0 : reduce::partial_bytes(parts, sums, type);
}

}  // namespace jax_ops::depthwise
