#include "ops/conv/depthwise/direct/plan.h"

#include <algorithm>

#include "ops/conv/depthwise/common/work.h"

namespace jax_ops::depthwise::direct {
namespace {

constexpr int64_t kCausalForwardWarps = 2, kCausalBackwardWarps = 4, kCausalBackwardPasses = 16;
constexpr int64_t kForwardSlots = 8, kBackwardSlots = 16;  // of a thread
// With more taps, arithmetic hides the loads, and prefetches only add to it.
constexpr int64_t kPrefetchedWidth = 9;

int slot_positions(const Problem& conv, Window window) {
  return window == Window::kCausal ? kSpan : kVectorBytes / conv.element_bytes;
}

std::optional<Plan> with_slots(const Problem& conv, Window window, Places places) {
  const int64_t in_row =
      (conv.is_backward() ? conv.length : conv.out_length) / slot_positions(conv, window);
  if (conv.batch * in_row > kMaxInt / kSpan || conv.channels > kMaxInt) return {};
  return Plan{.slots = int(conv.batch * in_row),
              .slots_per_row = SmallDivider(in_row),
              .places = places,
              .window = window};
}

// A thread takes up to about `most_each` slots, as long as that leaves `waves` times the warps that
// keep the GPU busy.
void deal_slots(Plan& plan, const Problem& conv, int64_t most_each, int64_t waves) {
  const int64_t all = plan.slots * conv.instances * conv.channels,
                each = clamped(all / (waves * kBusyWarps * kWarp), 1, most_each),
                blocks = clamped(plan.slots / (each * kBlockThreads), 1,
                                 conv.is_backward() ? conv.max_parts : kMaxInt);
  plan.run = round_up(ceil_div(plan.slots, blocks), kBlockThreads);
  plan.grid.threads = least<int64_t>(round_up(plan.slots, kWarp), kBlockThreads);
  plan.deal(conv, conv.channels, ceil_div(plan.slots, plan.run));
}

std::optional<Plan> plan_causal(const Problem& conv) {
  if (!is_causal(conv) || conv.dilation != 1 || conv.width > kCausalWidth || conv.length % kSpan)
    return {};
  auto plan = with_slots(conv, Window::kCausal, {kCausalWidth - conv.width, conv.width, 1});
  if (!plan) return {};
  const int64_t in_row = conv.length / kSpan, all = plan->slots * conv.instances * conv.channels,
                warps = conv.is_backward() ? kCausalBackwardWarps : kCausalForwardWarps;
  int64_t run = kCausalSlots * kWarp;
  if (conv.is_backward()) {
    run = most(kWarp * clamped(all / (kBusyWarps * kWarp), 1, kCausalBackwardPasses),
               ceil_div(plan->slots, warps * conv.max_parts));
    run = round_up(run, in_row <= run ? in_row : kWarp);
  }
  const int64_t runs = ceil_div(plan->slots, run);
  plan->deal(conv, conv.channels, ceil_div(runs, warps));
  plan->run = run, plan->grid.threads = ceil_div(runs, plan->parts) * kWarp;
  return plan;
}

std::optional<Plan> plan_spaced(const Problem& conv) {
  // The bias's gradient takes each dy from the thread that has x at the same position.
  if (conv.width > kSpacedWidth || (conv.is_backward() && conv.out_length > conv.length)) return {};
  for (int64_t distance : {conv.dilation, conv.pad, conv.length, conv.out_length}) {
    if (distance * conv.element_bytes % kVectorBytes) return {};
    if (std::abs(distance) > kMaxInt / (kSpacedWidth + 2)) return {};
  }
  auto plan = with_slots(conv, Window::kSpaced, {0, conv.width, 1});
  if (plan) deal_slots(*plan, conv, conv.is_backward() ? kBackwardSlots : kForwardSlots, 2);
  return plan;
}

std::optional<Plan> plan_near(const Problem& conv) {
  const int* reach =
      std::ranges::lower_bound(kNearReaches, most(conv.pad, conv.reach() - conv.pad));
  if (conv.element_bytes != 2 || conv.length != conv.out_length || conv.length % kSpan ||
      reach == std::end(kNearReaches))
    return {};
  auto plan = with_slots(conv, Window::kNear, {*reach - conv.pad, conv.width, conv.dilation});
  if (!plan) return {};
  plan->shape = reach - kNearReaches, plan->prefetches = conv.width <= kPrefetchedWidth;
  // With the longer reach, starting and adding up a block's sums is costly enough to want fewer.
  const int fewer = conv.is_backward() && plan->shape;
  deal_slots(*plan, conv, conv.is_backward() ? kBackwardSlots << fewer : kForwardSlots, 2 >> fewer);
  return plan;
}

}  // namespace

void Family::candidates(const Problem& conv, Gpu, Emit<Plan> emit) {
  if (conv.channels_last || !is_plain(conv) || conv.stride != 1) return;
  const auto offer = [&](std::optional<Plan> plan) {
    if (!plan) return;
    const int totals = 2 * std::ranges::max(kNearReaches) + 2;
    plan->grid.shared_bytes = conv.makes_sums() * plan->grid.threads / kWarp * totals * 4;
    emit(*plan);
  };
  offer(plan_causal(conv));
  if (conv.is_regular()) offer(plan_near(conv)), offer(plan_spaced(conv));
}

Traits Family::traits(const Plan& plan) {
  if (plan.window == Window::kNear) return {"near", {{{"reach", kNearReaches[plan.shape]}}}};
  return {plan.window == Window::kCausal ? "causal" : "spaced"};
}

Work Family::work(const Problem& conv, const Plan& plan, const Rates& k) {
  const double each = 1.0 * plan.grid.threads * slot_positions(conv, plan.window);
  if (plan.window == Window::kCausal)
    return work_of(conv, k.causal, plan, each * ceil_div(plan.run, kWarp), conv.width,
                   conv.has_taps);
  const bool is_near = plan.window == Window::kNear;
  return work_of(conv, is_near ? k.near : k.spaced, plan, each * plan.run / kBlockThreads,
                 conv.width, is_near ? plan.shape : conv.width * conv.element_bytes);
}

}  // namespace jax_ops::depthwise::direct
