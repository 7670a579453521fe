#include <bit>

#include "ops/conv/dense/common/sizing.h"
#include "ops/conv/dense/few_channels/plan.h"

namespace jax_ops::dense::few_channels {
namespace {

// With fewer, most of a square would be empty.
constexpr int64_t kFewestWideChannels = 12;
// A lane moves so many at once, so the wide side's lines must be made of them.
constexpr int64_t kLaneElements = 4;
// In a shorter row, overlapping squares could double the tiles.
constexpr int64_t kFewestOverlapped = 256;
constexpr int64_t kBlockWarps = 8;
constexpr int64_t kResidentWarps = 16;  // on a multiprocessor

std::optional<Layer> layer_of(const Windows& w, const Signal& y, const Fprop::WeightStrides& at,
                              bool x_is_thin) {
  if (!suits_tensor_cores(w) || w.groups != 1 || w.count != y.length || w.count == 0) return {};
  const int64_t thin = x_is_thin ? w.channels : w.outs, wide = x_is_thin ? w.outs : w.channels;
  if (thin == 0 || thin > kThinChannels || thin * w.taps > kThinTerms) return {};
  if (wide < kFewestWideChannels || (!x_is_thin && w.stride != 1)) return {};
  const Signal& side = x_is_thin ? y : w.x;
  if ((side.channels_last() ? wide : side.length) % kLaneElements != 0) return {};
  // Within a row, the kernels count the thin side's elements in 32 bits.
  const int64_t reach = (w.taps - 1) * w.dilation;
  const double farthest = (w.count + 2.0 * kSquare * kGatherWarps) * w.stride + 2.0 * reach +
                          std::abs(w.pad) + w.x.length;
  if (farthest * thin > kMaxCount || w.dilation > kMaxCount || w.instances > kMaxCount) return {};

  Layer layer{y,
              w.x,
              w.type,
              int(wide),
              int(thin),
              int(thin * w.taps),
              int(w.dilation),
              int(w.pad),
              SmallDivider(w.taps),
              SmallDivider(w.stride),
              int(at.origin),
              int(at.out),
              int(at.channel),
              int(at.tap),
              x_is_thin};
  if (x_is_thin) return layer;
  // A position of x meets those of y through the taps in reverse.
  std::swap(layer.wide, layer.thin), std::swap(layer.wide_stride, layer.thin_stride);
  layer.pad = reach - w.pad, layer.origin += (w.taps - 1) * at.tap, layer.tap_stride = -at.tap;
  return layer;
}

std::optional<Layer> layer_of(const Fprop& p, bool x_is_thin) {
  if (p.out_stride != 1 || p.out_offset != 0) return {};
  return layer_of(p, p.y, p.at, x_is_thin);
}

// Lays a block's warps out, with up to `most_across` across the channels.
BasePlan plan_tile(const Layer& layer, int64_t most_across) {
  BasePlan plan{layer};
  const int64_t squares = ceil_div(layer.channels, kSquare),
                across = balanced(squares, most_across);
  const int64_t along = clamped(ceil_div(layer.wide.length, kSquare), 1, kBlockWarps / across);
  plan.across = SmallDivider(across);
  plan.channel_tiles = SmallDivider(ceil_div(squares, across));
  plan.square_step = kSquare, plan.tile_step = plan.windows = along * kSquare;
  plan.grid.threads = across * along * kWarp;
  const int64_t reach = (layer.taps.divisor() - 1) * layer.dilation;
  plan.window_stride = layer.stride.divisor() * layer.thin.position_stride;
  plan.last_tap = reach - layer.pad;
  plan.first_inside = layer.stride.steps_below(layer.pad);
  plan.end_inside = least<int64_t>(layer.stride.steps_below(layer.thin.length + layer.pad - reach),
                                   layer.wide.length);
  return plan;
}

// Shares `windows` of each row out between about one wave of blocks.
bool plan_grid(BasePlan& plan, const Windows& w, int64_t windows, int64_t max_splits, Gpu gpu) {
  const int64_t tiles = ceil_div(windows, plan.tile_step);
  if (w.batch > kMaxCount / most(tiles, w.instances)) return false;
  const int64_t columns = w.instances * plan.channel_tiles.divisor(),
                wave = gpu.multiprocessors * (kResidentWarps * kWarp / plan.grid.threads);
  plan.batch = w.batch, plan.items = w.batch * tiles;
  plan.splits = clamped(wave / columns, 1, least<int64_t>(plan.items, max_splits));
  plan.window_tiles = SmallDivider(tiles), plan.instances = SmallDivider(w.instances);
  plan.grid.blocks = columns * plan.splits;
  return true;
}

// Lays out the lines whose sums are the thin side.
void plan_lines(GatherPlan& plan) {
  const int taps = plan.taps.divisor(), stride = plan.stride.divisor(),
            across = plan.across.divisor(), phase_taps = ceil_div(taps, stride);
  plan.results = plan.thin_channels * plan.owned.divisor();
  plan.phases = least(taps, stride), plan.phase_lines = phase_taps * across;
  plan.full_phases = taps - (phase_taps - 1) * stride;
  // A warp writes to eight terms' lines at once, at four places eight columns apart.
  const auto banks = [&](int pitch) {
    uint32_t taken = 0;
    for (int term = 0; term < least(plan.terms, 8); ++term) {
      const int later = term % taps / stride, phase = term % taps % stride,
                line = (term / taps * plan.phases + phase) * plan.phase_lines + later * across;
      taken |= 1 << (line * pitch + later * plan.dilation) % 8;
    }
    return std::popcount(taken);
  };
  const int shortest = plan.pitch = plan.windows + plan.halo;
  for (int pitch = shortest; pitch < shortest + 8; ++pitch) {
    if (banks(pitch) > banks(plan.pitch)) plan.pitch = pitch;
  }
  plan.half_floats = plan.thin_channels * plan.phases * plan.phase_lines * plan.pitch;
}

// `p` is there if the thin side is wanted, and `c` if the parameters' gradients are.
std::optional<GatherPlan> plan_gather(const Layer& layer, const Windows& w, const Fprop* p,
                                      const Wgrad* c, int64_t max_splits, Gpu gpu) {
  GatherPlan plan{plan_tile(layer, p ? kGatherWarps : kBlockWarps)};
  const int64_t stride = layer.stride.divisor(), warps = plan.grid.threads / kWarp;
  // The gradient of a thin bias is summed window by window too.
  int64_t windows = layer.x_is_thin ? layer.wide.length : most(w.count, w.x.length);
  if (p) {
    if (plan.channel_tiles.divisor() > 1 || layer.pad < 0) return {};
    if (stride > 1 && layer.dilation > 1) return {};
    const int64_t halo = round_up((w.taps - 1) * w.dilation / stride,
                                  layer.wide.channels_last() ? 1 : kLaneElements);
    if (2 * halo > plan.windows) return {};
    plan.halo = halo, plan.tile_step -= halo;
    plan.owned = SmallDivider(plan.tile_step * stride);
    plan_lines(plan);
    if (c) plan.staged_offset = warps * kSquare * kSquare;
    // Positions past the last window get their zeros from windows that do not exist.
    windows = most(layer.wide.length, ceil_div(layer.thin.length + layer.pad, stride));
  }
  if (c) plan.sums = c->sums, plan.thin = layer.x_is_thin ? c->x : c->dy;
  plan.grid.shared_bytes = most<int64_t>(plan.staged_offset + 2 * plan.half_floats,
                                         c ? warps * kSquare * kTotalsPitch : 0) *
                           sizeof(float);
  if (plan.grid.shared_bytes > gpu.shared_bytes) return {};
  if (!plan_grid(plan, w, windows, max_splits, gpu)) return {};
  // Blocks that would not shorten the longest share only add to the start and to the partial sums.
  const int columns = plan.grid.blocks / plan.splits;
  plan.splits = balanced(plan.items, plan.splits),
  plan.grid.blocks = int64_t{columns} * plan.splits;
  return plan;
}

std::optional<SpreadPlan> plan_spread(const Fprop& p, Gpu gpu) {
  const auto layer = layer_of(p, true);
  if (!layer) return {};
  SpreadPlan plan{plan_tile(*layer, kSpreadWarps)};
  if (!plan_grid(plan, p, p.count, kMaxCount, gpu)) return {};
  // Overlaps pay once stores set the pace.
  const bool splits_sectors =
      p.type == Type::kF32 && !p.y.channels_last() && p.count % (2 * kLaneElements) != 0;
  if (!splits_sectors || plan.items == plan.splits || p.count < kFewestOverlapped) return plan;
  plan.square_step = kOverlappedStep, plan.halo = kLaneElements;
  plan.tile_step = plan.windows / kSquare * kOverlappedStep;
  return plan_grid(plan, p, p.count + plan.halo, kMaxCount, gpu) ? std::optional(plan)
                                                                 : std::nullopt;
}

}  // namespace

void SpreadFamily::candidates(const Problem& problem, Emit<Plan> emit) {
  if (problem.pass != Pass::kFprop) return;
  if (const auto plan = plan_spread(problem.fprop, problem.gpu)) emit(*plan);
}

void GatherFamily::candidates(const Problem& problem, Emit<Plan> emit) {
  const auto& [pass, p, c, workspace_bytes, gpu, pullback] = problem;
  const auto layer = pass == Pass::kWgrad ? layer_of(c, c.dy, p.at, c.channels < c.outs)
                                          : layer_of(p, pass != Pass::kFprop);
  if (!layer) return;
  const auto plan = plan_gather(*layer, p, pass != Pass::kWgrad ? &p : nullptr,
                                pass >= Pass::kWgrad ? &c : nullptr, problem.max_splits(), gpu);
  if (plan) emit(*plan);
}

Traits SpreadFamily::traits(const Plan&) { return {"spread"}; }
Traits GatherFamily::traits(const Plan&) { return {"gather"}; }

}  // namespace jax_ops::dense::few_channels
