#include "ops/conv/depthwise/direct/plan.h"

#include <algorithm>

#include "ops/conv/depthwise/common/work.h"

namespace jax_ops::depthwise::direct {

namespace {

constexpr int64_t kBackwardWarps = 4, kBackwardPasses = 16;
constexpr int64_t kCausalForwardWarps = 2;

constexpr int64_t kSpacedForwardVectors = 8;  // of a thread
constexpr int64_t kSpacedBackwardVectors = 16;

// With more taps, arithmetic hides the loads, and prefetches only add to it.
constexpr int64_t kPrefetchedWidth = 9;

// Shares out each channel's vectors. A thread takes up to about `most_each`, as long as that leaves
// `waves` times the warps that keep the GPU busy.
std::optional<SpacedPlan> deal_vectors(const Problem& conv, int64_t most_each, int64_t waves = 2) {
  const int64_t in_row = (conv.is_backward() ? conv.length : conv.out_length) * conv.element_bytes /
                         kVectorBytes,
                vectors = conv.batch * in_row;
  if (vectors > kMaxInt / 2 || conv.channels > kMaxInt) return {};
  const int64_t channels = conv.instances * conv.channels;
  const int64_t each = clamped(vectors * channels / (waves * kBusyWarps * kWarp), 1, most_each);
  const int64_t blocks =
      clamped(vectors / (each * kSpacedThreads), 1, conv.is_backward() ? conv.max_parts : kMaxInt);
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

std::optional<CausalPlan> plan_causal(const Problem& conv) {
  if (conv.channels_last || !is_plain(conv) || !is_causal(conv)) return {};
  if (conv.dilation != 1 || conv.width > kCausalWidth || conv.length % kSpan != 0) return {};
  const int64_t in_row = conv.length / kSpan, slots = conv.batch * in_row;
  if (slots > kMaxInt / kSpan || conv.channels > kMaxInt / kCausalWidth) return {};
  const int64_t channels = conv.instances * conv.channels;
  int64_t run = kCausalSlots * kWarp, most_warps = kCausalForwardWarps;
  if (conv.is_backward()) {
    most_warps = kBackwardWarps;
    run = most(kWarp * clamped(slots * channels / (kBusyWarps * kWarp), 1, kBackwardPasses),
               ceil_div(slots, most_warps * conv.max_parts));
    run = round_up(run, in_row <= run ? in_row : kWarp);
  }
  const int64_t runs = ceil_div(slots, run), parts = ceil_div(runs, most_warps);
  constexpr int kSharedBytes = (kCausalWidth + 1) * kCausalThreads / kWarp * sizeof(float);
  return CausalPlan{
      {channels * parts, int(ceil_div(runs, parts) * kWarp), conv.is_backward() ? kSharedBytes : 0},
      int(slots),
      int(run),
      conv.channels * conv.length,
      parts,
      SmallDivider(in_row),
      SmallDivider(conv.channels),
      SmallDivider(parts)};
}

std::optional<SpacedPlan> plan_spaced(const Problem& conv) {
  if (conv.channels_last || !is_plain(conv) || conv.stride != 1 || conv.width > kSpacedWidth)
    return {};
  if (conv.has_state || conv.has_taps) return {};
  // The bias's gradient takes each dy from the thread that has x at the same position.
  if (conv.is_backward() &&
      (conv.activation.kind != Activation::kNone || conv.out_length > conv.length))
    return {};
  const int vector = kVectorBytes / conv.element_bytes;
  for (int64_t distance : {conv.dilation, conv.pad, conv.length, conv.out_length}) {
    if (distance % vector != 0 || std::abs(distance) > kMaxInt / (kSpacedWidth + 2)) return {};
  }
  constexpr int kSharedBytes = (kSpacedWidth + 1) * kSpacedThreads / kWarp * sizeof(float);
  auto plan =
      deal_vectors(conv, conv.is_backward() ? kSpacedBackwardVectors : kSpacedForwardVectors);
  if (plan) plan->grid.shared_bytes = kSharedBytes;
  return plan;
}

std::optional<NearPlan> plan_near(const Problem& conv) {
  if (conv.channels_last || !is_plain(conv) || conv.stride != 1 || conv.element_bytes != 2)
    return {};
  if (conv.has_state || conv.has_taps) return {};
  if (conv.is_backward() && conv.activation.kind != Activation::kNone) return {};
  if (conv.length != conv.out_length || conv.length % kSpan != 0 || conv.length > kMaxInt)
    return {};
  const int64_t farthest = most(conv.pad, conv.reach() - conv.pad);
  const int* reach = std::ranges::lower_bound(kNearReaches, farthest);
  if (reach == std::end(kNearReaches)) return {};
  // With the longer reach, starting and adding up a block's sums is costly enough to want fewer.
  const auto dealt = !conv.is_backward()     ? deal_vectors(conv, kSpacedForwardVectors)
                     : reach == kNearReaches ? deal_vectors(conv, kSpacedBackwardVectors)
                                             : deal_vectors(conv, 2 * kSpacedBackwardVectors, 1);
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
  if (conv.is_backward())
    plan.grid.shared_bytes = (2 * *reach + 2) * plan.grid.threads * sizeof(float);
  return plan;
}

double slots_of(const Problem& conv, const SpacedPlan& plan) {
  return 1.0 * plan.grid.blocks * plan.vectors_per_block * kVectorBytes / conv.element_bytes;
}

}  // namespace

void CausalFamily::candidates(const Problem& conv, Gpu, Emit<Plan> emit) {
  if (const auto plan = plan_causal(conv)) emit(*plan);
}

void NearFamily::candidates(const Problem& conv, Gpu, Emit<Plan> emit) {
  if (const auto plan = plan_near(conv)) emit(*plan);
}

void SpacedFamily::candidates(const Problem& conv, Gpu, Emit<Plan> emit) {
  if (const auto plan = plan_spaced(conv)) emit(*plan);
}

Traits CausalFamily::traits(const Plan&) { return {"causal"}; }
Traits NearFamily::traits(const Plan& plan) {
  return {"near", {{{"reach", kNearReaches[plan.shape]}}}};
}
Traits SpacedFamily::traits(const Plan&) { return {"spaced"}; }

Work CausalFamily::work(const Problem& conv, const Plan& plan, const Rates& k) {
  const double slots =
      1.0 * plan.grid.blocks * plan.grid.threads / kWarp * round_up(plan.run, kWarp) * kSpan;
  return work_of(conv, k.causal, plan.grid, plan.parts, slots, conv.width, conv.has_taps);
}

Work NearFamily::work(const Problem& conv, const Plan& plan, const Rates& k) {
  const double slots = slots_of(conv, plan) * plan.grid.threads / kSpacedThreads;
  return work_of(conv, k.near, plan.grid, plan.parts, slots, conv.width, plan.shape);
}

Work SpacedFamily::work(const Problem& conv, const Plan& plan, const Rates& k) {
  return work_of(conv, k.spaced, plan.grid, plan.parts, slots_of(conv, plan), conv.width,
                 conv.width * conv.element_bytes);
}

}  // namespace jax_ops::depthwise::direct
