#include "ops/conv/depthwise/warp_shuffle/plan.h"

#include <algorithm>

#include "ops/conv/depthwise/common/work.h"

namespace jax_ops::depthwise::warp_shuffle {

namespace {

constexpr int64_t kForwardWarps = 4;
constexpr int64_t kBackwardWarps = 4;
constexpr int64_t kForwardPassBytes = 16;  // of one element from each of a warp's passes
constexpr int64_t kBackwardPasses = 16;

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

  const int64_t channels = conv.instances * conv.channels;
  const int64_t each =
      clamped(plan.passes * channels / kBusyWarps, 1,
              conv.is_backward() ? kBackwardPasses : kForwardPassBytes / conv.element_bytes);
  const int64_t warps =
      least(ceil_div(plan.passes, each), conv.is_backward() ? kBackwardWarps : kForwardWarps);
  // Rounding down spares a short channel the second kernel.
  int64_t blocks = most<int64_t>(plan.passes / (warps * each), 1);
  if (conv.is_backward()) blocks = least(blocks, conv.max_parts);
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
