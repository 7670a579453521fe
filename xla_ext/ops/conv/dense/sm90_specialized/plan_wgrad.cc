#include <algorithm>
#include <utility>

#include "ops/conv/dense/common/sizing.h"
#include "ops/conv/dense/sm90_specialized/plan.h"

namespace jax_ops::dense::sm90_specialized {
namespace {

constexpr int kBytes = sizeof(float), kBanks = 32;
// A box that is rounded has at most so many positions, in either order.
constexpr int kMostPositions = device::Boxes::kMaxLines;
// With fewer, most of an octet or of the columns would be empty.
constexpr int64_t kFewestChannels = 24, kFewestOuts = 32;
constexpr int kMostWaves = 3, kUsualWindows = 32;

bool suits(const Wgrad& c) {
  return c.type == Type::kF32 && suits_tensor_cores(c) && suits_boxes(c) && c.count > 0 &&
         c.x.channels_last() == c.dy.channels_last() && c.channels % kQuad == 0 &&
         c.outs % kQuad == 0 && c.channels >= kFewestChannels && c.outs >= kFewestOuts &&
         most(c.x.length, c.count) <= kMaxCount / kQuad && c.stride < kMostPositions / kStepWindows;
}

// With channels first, the most words that the first unit reads at once from one bank.
int count_conflicts(const Wgrad& c, int pitch, bool taps_within_quads) {
  const int taps = taps_within_quads ? c.taps : 1;
  int words[kWarp], banks[kBanks] = {};
  for (int lane = 0; lane < kWarp; ++lane) {
    words[lane] = lane / 4 / taps * pitch + lane / 4 % taps * c.dilation + lane % 4 * c.stride;
    banks[words[lane] % kBanks] += std::count(words, words + lane, words[lane]) == 0;
  }
  return std::ranges::max(banks);
}

// Takes the shortest pitch, and the order of the lanes, with the fewest conflicts.
void plan_rows(WgradPlan& plan, const Wgrad& c, int positions) {
  plan.conflicts = kWarp + 1;
  const int shortest = round_up(positions, kQuad);
  for (int words = shortest; words <= least(shortest + 2 * kQuad, kMostPositions); words += kQuad) {
    for (const bool taps_within_quads : {false, true}) {
      const int conflicts = count_conflicts(c, words, taps_within_quads);
      if (conflicts >= plan.conflicts) continue;
      plan.x.pitch = words * kBytes, plan.conflicts = conflicts;
      plan.taps_within_quads = taps_within_quads;
    }
  }
}

// For `positions` of `octets` at a time, from `offset` on. Returns where they end.
int plan_quads(QuadPlan& plan, bool last, int octets, int positions, int offset) {
  plan.offset = offset, plan.lines = last ? positions : 8 * octets;
  plan.box_bytes = plan.lines * plan.pitch;
  plan.box_pitch = round_up(plan.box_bytes, last ? kStageAlignment : kBoxAlignment);
  for (int i = 0; i < kQuad; ++i) {
    plan.origins[i] = i * plan.box_pitch + ((i * plan.length - plan.pad) & (kQuad - 1)) * kBytes;
    plan.origins[kQuad + i] = plan.origins[i] + 4 * plan.stride * kBytes;
  }
  return offset + (last ? octets : kQuad) * plan.box_pitch;
}

// Lays out shared memory for stages of `windows`, if they fit.
bool plan_stages(WgradPlan& plan, const Wgrad& c, int octets, int windows, Gpu gpu) {
  const bool last = c.x.channels_last();
  const int columns = kWgradShapes[plan.shape].columns;
  // With channels first, a line begins at the vector that holds its first position.
  const int64_t skew = last ? 0 : kQuad - 1,
                positions = (windows - 1) * c.stride +
                            !plan.taps_apart * (c.taps - 1) * c.dilation + 1 + skew;
  if (positions > kMostPositions || 8 * octets > device::Boxes::kMaxLines) return false;
  plan.windows = windows;
  plan.x = {.pitch = device::kPanelLineBytes,
            .stride = int(c.stride),
            .pad = int(c.pad),
            .length = int(c.x.length)};
  plan.dy = {.pitch = int(last ? plan.x.pitch : odd_pitch((windows + skew) * kBytes, kVectorBytes)),
             .stride = 1,
             .length = int(c.count)};
  if (last) {
    plan.conflicts = most<int>(std::gcd(c.stride, 8) / 2, 1);
  } else {
    plan_rows(plan, c, positions);
  }
  const int filled = plan_quads(plan.dy, last, columns / kOctet, windows, 0);
  plan.stage_bytes = plan_quads(plan.x, last, octets, positions, filled);
  plan.strips_offset = plan.depth * plan.stage_bytes;
  plan.strips_bytes = columns * windows * kBytes;
  plan.mbarriers_offset = most(plan.strips_offset + 2 * plan.strips_bytes,
                               columns * kWgradShapes[plan.shape].column_pitch() * kBytes);
  plan.grid.shared_bytes = plan.mbarriers_offset + kWgradMbarriers * sizeof(uint64_t);
  return plan.grid.shared_bytes <= gpu.shared_bytes;
}

// The most octets that a block's units touch.
int count_octets(const WgradPlan& plan) {
  const int own = 4 * plan.consumers, taps = plan.taps.divisor();
  int octets = 0;
  for (int first = 0; first < least(plan.units, own * taps); first += own)
    octets = most(octets, (least(first + own, plan.units) - 1) / taps - first / taps + 1);
  return octets;
}

void list_plans(WgradPlan plan, const Problem& problem, Emit<WgradPlan> emit) {
  const Wgrad& c = problem.wgrad;
  const int units = least(plan.units, 4 * plan.consumers);
  const int64_t reach = (c.taps - 1) * c.dilation,
                usual = least<int64_t>(kUsualWindows * c.stride, kMostPositions / 2);
  const int octets = count_octets(plan);
  const auto fits = [&](int64_t steps) {
    return plan_stages(plan, c, plan.taps_apart ? units : octets, steps * kStepWindows,
                       problem.gpu);
  };
  plan.taps_apart = c.x.channels_last() && (reach + usual > kMostPositions ||
                                            octets * (reach + usual) > units * usual || !fits(1));
  const int64_t all_steps = ceil_div(c.count, kStepWindows),
                most_steps =
                    largest(least<int64_t>(all_steps, kMostPositions / kStepWindows), fits);
  if (most_steps == 0 || !fits(balanced(all_steps, most_steps))) return;
  const int64_t row_tiles = ceil_div(plan.units, 4 * plan.consumers),
                column_tiles = ceil_div(c.outs, kWgradShapes[plan.shape].columns),
                window_tiles = ceil_div(c.count, plan.windows);
  const int64_t tiles = c.instances * c.groups * column_tiles * row_tiles,
                items = c.batch * window_tiles;
  if (tiles > kMaxCount || items > kMaxCount) return;
  plan.row_tiles = SmallDivider(row_tiles), plan.column_tiles = SmallDivider(column_tiles);
  plan.window_tiles = SmallDivider(window_tiles), plan.items = items;
  for (int waves = 1; waves <= kMostWaves; ++waves) {
    const int64_t wanted =
        clamped(waves * problem.gpu.multiprocessors / tiles, 1, problem.max_splits());
    const int splits = ceil_div(items, ceil_div(items, wanted));
    if (std::exchange(plan.splits, splits) == splits) continue;
    plan.grid.blocks = tiles * splits;
    emit(plan);
    if (8 * plan.grid.blocks >= 7 * waves * problem.gpu.multiprocessors) break;
  }
}

}  // namespace

void WgradFamily::candidates(const Problem& problem, Emit<Plan> emit) {
  const Wgrad& c = problem.wgrad;
  if (problem.pass != Pass::kWgrad || !suits(c)) return;
  Plan plan{};
  plan.units = ceil_div(c.channels, kOctet) * c.taps, plan.taps = SmallDivider(c.taps);
  plan.groups = SmallDivider(c.groups), plan.instances = SmallDivider(c.instances);
  for (plan.shape = 0; plan.shape < int{std::size(kWgradShapes)}; ++plan.shape) {
    if (kWgradShapes[plan.shape].columns >= c.outs + kOctet && plan.shape > 0) break;
    plan.consumers = kWgradShapes[plan.shape].consumers;
    plan.grid.threads = (plan.consumers + 1) * kWarpgroupThreads;
    list_plans(plan, problem, emit);
  }
}

Traits WgradFamily::traits(const Plan& plan) {
  return {"",
          {{{"columns", kWgradShapes[plan.shape].columns},
            {"consumers", plan.consumers},
            {"splits", plan.splits}}}};
}

}  // namespace jax_ops::dense::sm90_specialized
