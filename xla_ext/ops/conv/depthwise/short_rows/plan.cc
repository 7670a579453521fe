#include "ops/conv/depthwise/short_rows/plan.h"

#include <numeric>

#include "base/slabs.h"
#include "ops/conv/depthwise/common/work.h"

namespace jax_ops::depthwise::short_rows {

namespace {

constexpr int64_t kShortRowBytes = 128;
constexpr int64_t kShortTileBytes = 12288;  // of one array
constexpr int64_t kShortBlocks = 2112;

std::optional<Plan> plan_of(const Problem& conv) {
  if (conv.channels_last || !is_plain(conv) || conv.stride != 1 || conv.dilation != 1) return {};
  if (!conv.is_regular()) return {};
  if (conv.pad > kShortReach || conv.reach() - conv.pad > kShortReach) return {};
  const int64_t length = most(conv.length, conv.out_length);
  if (length * conv.element_bytes > kShortRowBytes) return {};
  // Rows of such a size begin in too few banks.
  if (conv.length * conv.element_bytes % (4 * kVectorBytes) == 0) return {};
  if (conv.batch > kMaxInt / 2 || conv.channels > kMaxInt) return {};

  Plan plan{};
  const int64_t tiles_across = ceil_div(conv.channels, kBlockThreads);
  const int64_t channels = ceil_div(conv.channels, tiles_across),
                columns = conv.instances * tiles_across;
  plan.rows = least(kBlockThreads / channels, conv.batch);
  const int64_t room = span_room(plan.rows * channels * length, conv.element_bytes);
  const int64_t spans = ceil_div(conv.batch, plan.rows);
  const auto fits = [&](int count) {
    return count * kWarp <= kBlockThreads && count * (room - kVectorBytes) <= kShortTileBytes &&
           spans / count * columns >= kShortBlocks;
  };
  while (fits(2 << plan.span_bits)) ++plan.span_bits;
  const int64_t tiles = ceil_div(spans, 1 << plan.span_bits);
  int64_t blocks = ceil_div(kShortBlocks, columns);
  if (conv.is_backward()) blocks = least(blocks, conv.max_parts);
  plan.deal(conv, tiles_across, ceil_div(tiles, ceil_div(tiles, blocks)));
  plan.room = room / conv.element_bytes;
  plan.places = {kShortReach - conv.pad, conv.width, 1};
  plan.channels = SmallDivider(channels);
  constexpr int64_t kTotalsBytes = (2 * kShortReach + 2) * kBlockThreads * sizeof(float);
  const int64_t buffer = room << plan.span_bits;
  plan.grid.threads = kBlockThreads;
  plan.grid.shared_bytes = conv.is_backward() ? most(3 * buffer, kTotalsBytes) : 2 * buffer;
  return plan;
}

}  // namespace

void Family::candidates(const Problem& conv, Emit<Plan> emit) {
  if (const auto plan = plan_of(conv)) emit(*plan);
}

Traits Family::traits(const Plan&) { return {}; }

Work Family::work(const Problem& conv, const Plan& plan, const Rates& k) {
  const int64_t length = most(conv.length, conv.out_length),
                spans = round_up(ceil_div(conv.batch, plan.rows),
                                 int64_t{plan.parts} << plan.span_bits);
  const double slots = 1.0 * spans / plan.parts * kBlockThreads * round_up(length, 4);
  return work_of(conv, k.rows, plan, slots, conv.width,
                 std::gcd<int64_t>(conv.length * conv.element_bytes / 4, kWarp));
}

}  // namespace jax_ops::depthwise::short_rows
