#include "ops/conv/depthwise/warp_shuffle/plan.h"

#include <algorithm>

#include "ops/conv/depthwise/common/work.h"

namespace jax_ops::depthwise::warp_shuffle {

namespace {

// Each of a channel's blocks has so many warps.
struct Share {
  int64_t warps, blocks;
};

Share forward_share(const Problem& conv, int64_t passes) {
  constexpr int64_t kWarps = 4;
  constexpr int64_t kPassBytes = 16;  // of one element from each of a warp's passes
  const int64_t each = clamped(passes * conv.instances * conv.channels / kBusyWarps, 1,
                               kPassBytes / conv.element_bytes);
  const int64_t warps = least(ceil_div(passes, each), kWarps);
  return {warps, most<int64_t>(passes / (warps * each), 1)};
}

// A warp ends by adding up its sums, so it wants many passes, and the waves are few. The costs
// count the time in which a multiprocessor issues one pass, and are those of an H100.
Share backward_share(const Problem& conv, const WindowShape& shape, int64_t passes) {
  constexpr double kPassLatency = 24, kTail = 4, kBlock = 4, kSecondKernel = 30;
  constexpr int64_t kWarps = kBlockThreads / kWarp, kMostPasses = 64;
  const int64_t resident = kWarps * shape.backward_blocks(conv.element_bytes, conv.is_fused());
  std::pair<double, Share> best{INFINITY, {}};
  for (int64_t warps = 1; warps <= least(kWarps, passes); ++warps) {
    const int64_t limit = least(ceil_div(passes, warps), conv.max_parts);
    for (int64_t blocks = least(ceil_div(passes, warps * kMostPasses), limit); blocks <= limit;
         blocks += ceil_div(blocks, 4)) {
      const int64_t each = ceil_div(passes, warps * blocks);
      const int64_t own =
          ceil_div(conv.instances * conv.channels * blocks, conv.gpu.multiprocessors);
      const double cost =
          (each + 1) * (1.0 * own * warps + kPassLatency * ceil_div(own, resident / warps)) +
          kTail * each + kBlock * own + kSecondKernel * (conv.makes_sums() && blocks > 1);
      if (cost < best.first) best = {cost, {warps, blocks}};
    }
  }
  return best.second;
}

std::optional<Plan> plan_of(const Problem& conv) {
  if (conv.channels_last || !is_plain(conv) || (conv.dilation != 1 && conv.has_taps)) return {};
  // Input and output rows must begin at the same place in their vectors.
  if ((conv.length - conv.out_length * conv.stride) % kSpan != 0) return {};
  if (conv.shares_signal && conv.batch * conv.channels * conv.length % kSpan != 0) return {};
  const bool regular = conv.length % kSpan == 0 && !conv.has_state && !conv.has_taps;
  const WindowShape* shape = std::ranges::find_if(kWindowShapes, [&](const WindowShape& s) {
    return s.stride == conv.stride && conv.pad <= s.left && conv.reach() - conv.pad <= s.right &&
           (s.irregular || regular);
  });
  if (shape == std::end(kWindowShapes)) return {};
  if (conv.is_fused() && (shape >= kWindowShapes + kFusedShapes || conv.length % kSpan)) return {};

  Plan plan{};
  plan.shape = shape - kWindowShapes;
  plan.span = conv.reach() + 1, plan.places = {shape->left - conv.pad, conv.width, conv.dilation};
  plan.gap = ceil_div(most(shape->left, shape->right), kSpan);
  // The activation's input at the edge of the halo needs a halo of its own.
  plan.halo = conv.recomputes() ? ceil_div(shape->left + shape->right, kSpan) : plan.gap;
  const int64_t extent = most(conv.length, conv.out_length * conv.stride);
  const int64_t in_row = ceil_div(extent + (conv.length % kSpan ? kSpan - 1 : 0), kSpan);
  // An even count keeps each pass on whole 32-byte sectors.
  const int64_t slots_per_row = round_up(in_row + plan.gap, 2);
  if (extent > kMaxInt || conv.batch > kMaxInt / slots_per_row || conv.channels > kMaxInt)
    return {};
  plan.slots = conv.batch * slots_per_row;
  plan.passes = ceil_div(plan.slots + plan.gap % 2, kWarp - 2 * plan.halo);

  const auto [warps, blocks] = conv.is_backward() ? backward_share(conv, *shape, plan.passes)
                                                  : forward_share(conv, plan.passes);
  plan.passes_per_block = round_up(ceil_div(plan.passes, blocks), warps);
  plan.deal(conv, conv.channels, ceil_div(plan.passes, plan.passes_per_block));
  plan.slots_per_row = SmallDivider(slots_per_row), plan.grid.threads = warps * kWarp;
  const int totals = conv.is_fused() ? 2 * kWarp : shape->places() + 1;
  plan.grid.shared_bytes = conv.makes_sums() * warps * totals * sizeof(float);
  return plan;
}

}  // namespace

void Family::candidates(const Problem& conv, Emit<Plan> emit) {
  if (const auto plan = plan_of(conv)) emit(*plan);
}

Traits Family::traits(const Plan& plan) { return {"", {{{"tile", plan.shape}}}}; }

Work Family::work(const Problem& conv, const Plan& plan, const Rates& k) {
  const WindowShape& shape = kWindowShapes[plan.shape];
  const double slots = 1.0 * plan.passes_per_block * kWarp * kSpan;
  return work_of(conv, shape.irregular ? k.irregular : k.regular, plan, slots,
                 1.0 * conv.width / conv.stride, shape.left + shape.right);
}

}  // namespace jax_ops::depthwise::warp_shuffle
