#include <utility>

#include "ops/conv/dense/common/sizing.h"
#include "ops/conv/dense/sm90_resident_tf32/plan.h"

namespace jax_ops::dense::sm90_resident_tf32 {
namespace {

// With fewer, most of a batch or of the columns would be empty.
constexpr int64_t kFewestChannels = 8;
// The weights of more would not fit anyway.
constexpr int64_t kMostTerms = 2048;
constexpr int kRingMbarrierBytes = 320;
// A stage arrives in the time that a tile's products with so many weights take. Fetching further
// ahead is slower.
constexpr int kWeightsAhead = 24576;

bool has_vectors(const Signal& signal, int64_t channels) {
  return piece_bytes(signal, channels, sizeof(float)) == kVectorBytes;
}

bool suits(const Fprop& p) {
  if (p.type != Type::kF32 || p.weight.type != Type::kF32) return false;
  if (!suits_tensor_cores(p) || !suits_boxes(p) || !has_vectors(p.x, p.channels)) return false;
  if (p.stride != 1 || p.out_stride != 1 || p.x.channels_last() != p.y.channels_last())
    return false;
  return least(p.channels, p.outs) >= kFewestChannels && p.channels * p.taps <= kMostTerms;
}

bool plan_stages(Plan& plan) {
  const Fprop& p = plan.fprop;
  plan.height = p.channels > kBatchTerms ? kTileRows : kBatchTerms;
  plan.chunks = ceil_div(p.channels, plan.height);
  plan.stages = plan.chunks * p.taps / plan.stage_taps;
  int64_t positions = kTileRows + (plan.stage_taps - 1) * p.dilation;
  if (positions > device::Boxes::kMaxLines) return false;
  const bool last = p.x.channels_last();
  // A line begins at the vector that holds its first position.
  if (!last) positions += plan.stage_taps == p.taps ? -p.pad & (kQuad - 1) : kQuad - 1;
  plan.lines = last ? positions : plan.height;
  plan.pitch = odd_pitch(last ? plan.height : positions, kQuad);
  plan.first_offset = last ? 0 : -p.pad & (kQuad - 1);
  plan.tap_offset = p.dilation * (last && plan.stage_taps > 1 ? plan.pitch : 1);
  plan.offset_mask = plan.stage_taps > 1 ? ~0 : last ? 0 : kQuad - 1;
  plan.stage_bytes = round_up(plan.lines * plan.pitch * sizeof(float), kBoxAlignment);
  return true;
}

bool plan_memory(Plan& plan, Gpu gpu) {
  const Fprop& p = plan.fprop;
  int64_t bytes = 0;
  const auto take = [&](int64_t floats) {
    return std::exchange(bytes, round_up(bytes + floats * sizeof(float), kBoxAlignment));
  };
  // Three more vectors put the weights of adjacent taps in different banks.
  plan.unit_bytes = plan.height * (plan.columns + 1) * sizeof(float) + 3 * kVectorBytes;
  plan.weights_offset = take(p.taps * plan.chunks * plan.unit_bytes / sizeof(float));
  plan.biases_offset = take(plan.columns);
  plan.results_offset = take(plan.warpgroups * kTileRows * kStagedPitch);
  plan.input_offset = take(plan.has_wgrad * kTileRows * plan.columns);
  plan.strips_offset = take(plan.has_wgrad * kTileRows * (plan.columns + 1));
  plan.stages_offset = bytes;
  const int each = (1 + bool(plan.pullback)) * plan.stage_bytes;
  const int64_t room = (gpu.shared_bytes - kRingMbarrierBytes - bytes) / each;
  if (room < 2) return false;
  const int ahead = ceil_div(kWeightsAhead, plan.stage_taps * plan.height * plan.columns);
  plan.depth = least<int64_t>(room, least(1 + ahead, kMaxDepth)),
  plan.lap = SmallDivider(plan.depth);
  // These lines are hardly longer than the weights, so they end before the stages.
  plan.sums_pitch = odd_pitch(plan.columns * p.taps, kQuad);
  plan.mbarriers_offset = bytes + plan.depth * each;
  plan.grid.shared_bytes = plan.mbarriers_offset + kRingMbarrierBytes;
  return true;
}

bool plan_grid(Plan& plan, int64_t max_splits, Gpu gpu) {
  const Fprop& p = plan.fprop;
  const int64_t of_dy = p.x.length + p.pad - plan.bias_tap * p.dilation;
  const int64_t tiles = ceil_div(plan.has_wgrad ? most(p.count, of_dy) : p.count, kTileRows);
  const int64_t column_tiles = ceil_div(p.outs, plan.columns),
                others = p.instances * p.groups * column_tiles;
  if (p.batch * tiles > kMaxCount / plan.stages || others > kMaxCount) return false;
  plan.items = p.batch * tiles;
  plan.splits = clamped(gpu.multiprocessors / others, 1, least<int64_t>(plan.items, max_splits));
  plan.column_tiles = SmallDivider(column_tiles), plan.window_tiles = SmallDivider(tiles);
  plan.groups = SmallDivider(p.groups), plan.instances = SmallDivider(p.instances);
  plan.grid.blocks = others * plan.splits, plan.grid.threads = (kConsumers + 1) * kWarpgroupThreads;
  return true;
}

bool plan_units(Plan& plan) {
  const int units = plan.stages * plan.stage_taps;
  for (int i = 0; i < int(std::size(plan.units)); ++i) {
    const int tap = i % plan.fprop.taps;
    plan.units[i] = {least(i / plan.stage_taps, plan.stages), tap,
                     (plan.first_offset + tap * plan.tap_offset) & plan.offset_mask};
  }
  return plan.fprop.outs <= plan.columns && units <= kWgradConsumers * (kRowSums / plan.columns);
}

void list_plans(Plan plan, int64_t max_splits, Gpu gpu, Emit<Plan> emit) {
  const Fprop& p = plan.fprop;
  plan.warpgroups = kConsumers - plan.has_wgrad * kWgradConsumers;
  plan.taps = SmallDivider(p.taps), plan.whole_vectors = has_vectors(p.y, p.outs);
  if (plan.is_fused() && !plan.whole_vectors) return;
  for (const int columns : kColumnCounts) {
    for (const int stage_taps : {int(p.taps), 1}) {
      plan.columns = columns, plan.stage_taps = stage_taps;
      if (!plan_stages(plan) || (plan.has_wgrad && !plan_units(plan))) continue;
      if (plan_memory(plan, gpu) && plan_grid(plan, max_splits, gpu)) emit(plan);
    }
    if (columns >= p.outs) break;
  }
}

}  // namespace

void Family::candidates(const Problem& problem, Emit<Plan> emit) {
  if (problem.pass == Pass::kFprop && !problem.pullback && suits(problem.fprop))
    list_plans({.fprop = problem.fprop}, INT32_MAX, problem.gpu, emit);
  const Wgrad& c = problem.wgrad;
  if (problem.pass != Pass::kBackward || c.stride != 1) return;
  const Fprop p = dgrad_phases(problem.fprop).front();
  if (!suits(p) || !has_vectors(c.x, c.channels) || p.pad < 0) return;
  const int bias_tap = least(p.pad / p.dilation, p.taps - 1);
  list_plans({.fprop = p,
              .has_wgrad = true,
              .input = c.x,
              .bias_tap = bias_tap,
              .pullback = problem.pullback},
             problem.max_splits(), problem.gpu, emit);
}

Traits Family::traits(const Plan& plan) {
  return {"", {{{"columns", plan.columns}, {"taps", plan.stage_taps}}}};
}

}  // namespace jax_ops::dense::sm90_resident_tf32
