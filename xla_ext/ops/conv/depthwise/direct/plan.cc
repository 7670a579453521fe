#include "ops/conv/depthwise/direct/plan.h"

#include "ops/conv/depthwise/common/work.h"

namespace jax_ops::depthwise::direct {
namespace {

constexpr int64_t kCausalForwardWarps = 2, kCausalBackwardWarps = 4, kCausalBackwardPasses = 16;
constexpr int64_t kForwardSlots = 8, kBackwardSlots = 16;  // of a thread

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
  if (!plan) return {};
  // A thread takes several slots, as long as that leaves twice the warps that keep the GPU busy.
  const int64_t all = plan->slots * conv.instances * conv.channels,
                each = clamped(all / (2 * kBusyWarps * kWarp), 1,
                               conv.is_backward() ? kBackwardSlots : kForwardSlots),
                blocks = clamped(plan->slots / (each * kBlockThreads), 1,
                                 conv.is_backward() ? conv.max_parts : kMaxInt);
  plan->run = round_up(ceil_div(plan->slots, blocks), kBlockThreads);
  plan->grid.threads = least<int64_t>(round_up(plan->slots, kWarp), kBlockThreads);
  plan->deal(conv, conv.channels, ceil_div(plan->slots, plan->run));
  return plan;
}

}  // namespace

void Family::candidates(const Problem& conv, Emit<Plan> emit) {
  if (conv.channels_last || !is_plain(conv) || conv.stride != 1) return;
  const auto offer = [&](std::optional<Plan> plan) {
    if (!plan) return;
    plan->grid.shared_bytes =
        conv.makes_sums() * plan->grid.threads / kWarp * (kSpacedWidth + 1) * 4;
    emit(*plan);
  };
  offer(plan_causal(conv));
  if (conv.is_regular()) offer(plan_spaced(conv));
}

Traits Family::traits(const Plan& plan) {
  return {plan.window == Window::kCausal ? "causal" : "spaced"};
}

Work Family::work(const Problem& conv, const Plan& plan, const Rates& k) {
  const double each = 1.0 * plan.grid.threads * slot_positions(conv, plan.window);
  if (plan.window == Window::kCausal)
    return work_of(conv, k.causal, plan, each * ceil_div(plan.run, kWarp), conv.width,
                   conv.has_taps);
  return work_of(conv, k.spaced, plan, each * plan.run / kBlockThreads, conv.width,
                 conv.width * conv.element_bytes);
}

}  // namespace jax_ops::depthwise::direct
