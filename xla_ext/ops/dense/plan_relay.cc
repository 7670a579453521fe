#include <utility>

#include "ops/dense/relay_plan.h"
#include "ops/dense/sizing.h"

namespace jax_ops::dense {
namespace {

// With fewer, most of a batch or of the columns would be empty.
constexpr int64_t kFewestChannels = 8;
// The weights of more would not fit anyway.
constexpr int64_t kMostTerms = 2048;
constexpr int kRelayArrivalsBytes = 256;
// A stage arrives in the time that a tile's products with so many weights take. Fetching further
// ahead is slower.
constexpr int kWeightsAhead = 24576;

bool has_vectors(const Signal& signal, int64_t channels) {
  return piece_bytes(signal, channels, sizeof(float)) == kVectorBytes;
}

bool suits(const Product& p) {
  if (p.type != Type::kF32 || p.weight.type != Type::kF32) return false;
  if (!suits_tensor_cores(p) || !suits_boxes(p) || !has_vectors(p.x, p.channels)) return false;
  if (p.stride != 1 || p.out_stride != 1 || p.x.channels_last() != p.y.channels_last())
    return false;
  return least(p.channels, p.outs) >= kFewestChannels && p.channels * p.taps <= kMostTerms;
}

bool plan_stages(RelayPlan& plan) {
  const Product& p = plan.product;
  plan.height = p.channels > kRelayBatch ? kTileRows : kRelayBatch;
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

bool plan_memory(RelayPlan& plan, int shared_bytes) {
  const Product& p = plan.product;
  int64_t bytes = 0;
  const auto take = [&](int64_t floats) {
    return std::exchange(bytes, round_up(bytes + floats * sizeof(float), kBoxAlignment));
  };
  // Three more vectors put the weights of adjacent taps in different banks.
  plan.unit_bytes = plan.height * (plan.columns + 1) * sizeof(float) + 3 * kVectorBytes;
  plan.weights_offset = take(p.taps * plan.chunks * plan.unit_bytes / sizeof(float));
  plan.biases_offset = take(plan.columns);
  plan.results_offset = take(plan.teams * kTileRows * kRelayResultPitch);
  plan.input_offset = take(plan.correlates * kTileRows * plan.columns);
  plan.strips_offset = take(plan.correlates * kTileRows * (plan.columns + 1));
  plan.stages_offset = bytes;
  const int64_t room = (shared_bytes - kRelayArrivalsBytes - bytes) / plan.stage_bytes;
  if (room < 2) return false;
  const int ahead = ceil_div(kWeightsAhead, plan.stage_taps * plan.height * plan.columns);
  plan.depth = SmallDivider(least<int64_t>(room, least(1 + ahead, kRelayDepth)));
  // These lines are hardly longer than the weights, so they end before the stages.
  plan.sums_pitch = odd_pitch(plan.columns * p.taps, kQuad);
  plan.arrivals_offset = bytes + plan.depth.divisor() * plan.stage_bytes;
  plan.grid.shared_bytes = plan.arrivals_offset + kRelayArrivalsBytes;
  return true;
}

bool plan_grid(RelayPlan& plan, int64_t max_parts) {
  const Product& p = plan.product;
  const int64_t of_dy = p.x.length + p.pad - plan.bias_tap * p.dilation;
  const int64_t tiles = ceil_div(plan.correlates ? most(p.count, of_dy) : p.count, kTileRows);
  const int64_t column_tiles = ceil_div(p.outs, plan.columns),
                others = p.groups * p.sets * column_tiles;
  if (p.batch * tiles > kMaxCount / plan.stages || others > kMaxCount) return false;
  plan.items = p.batch * tiles;
  plan.parts = clamped(kNominalMultiprocessors / others, 1, least<int64_t>(plan.items, max_parts));
  plan.column_tiles = SmallDivider(column_tiles), plan.window_tiles = SmallDivider(tiles);
  plan.sets = SmallDivider(p.sets), plan.groups = SmallDivider(p.groups);
  plan.grid.blocks = others * plan.parts, plan.grid.threads = (kRelayTeams + 1) * kTeamThreads;
  return true;
}

bool plan_units(RelayPlan& plan) {
  const int units = plan.stages * plan.stage_taps;
  for (int i = 0; i < int(std::size(plan.units)); ++i) {
    const int tap = i % plan.product.taps;
    plan.units[i] = {least(i / plan.stage_taps, plan.stages), tap,
                     (plan.first_offset + tap * plan.tap_offset) & plan.offset_mask};
  }
  return plan.product.outs <= plan.columns &&
         units <= kRelayCorrelationTeams * (kRelayRowSums / plan.columns);
}

std::optional<RelayPlan> fastest(RelayPlan plan, int64_t max_parts, int shared_bytes) {
  const Product& p = plan.product;
  plan.teams = kRelayTeams - plan.correlates * kRelayCorrelationTeams;
  plan.taps = SmallDivider(p.taps), plan.whole_vectors = has_vectors(p.y, p.outs);
  std::optional<RelayPlan> best;
  for (const int columns : kRelayColumns) {
    for (const int stage_taps : {int(p.taps), 1}) {
      plan.columns = columns, plan.stage_taps = stage_taps;
      if (!plan_stages(plan) || (plan.correlates && !plan_units(plan))) continue;
      if (!plan_memory(plan, shared_bytes) || !plan_grid(plan, max_parts)) continue;
      plan.cycles = cycles_of(plan);
      if (!best || plan.cycles < best->cycles) best = plan;
    }
    if (columns >= p.outs) break;
  }
  return best;
}

}  // namespace

std::optional<RelayPlan> plan_relay(const Product& p, int shared_bytes) {
  if (!suits(p)) return {};
  return fastest({.product = p}, INT32_MAX, shared_bytes);
}

std::optional<RelayPlan> plan_relay_backward(const Product& forward, const Correlation& c,
                                             int64_t max_parts, int shared_bytes) {
  if (c.stride != 1 || c.x.length == 0) return {};
  const Product p = transposed(forward, forward.y, forward.x).front();
  if (!suits(p) || !has_vectors(c.x, c.channels) || p.pad < 0) return {};
  const int bias_tap = least(p.pad / p.dilation, p.taps - 1);
  return fastest({.product = p, .correlates = true, .input = c.x, .bias_tap = bias_tap}, max_parts,
                 shared_bytes);
}

}  // namespace jax_ops::dense
