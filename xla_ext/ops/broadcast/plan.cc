#include "ops/broadcast/plan.h"

#include <numeric>

namespace jax_ops::broadcast {
namespace {

constexpr int64_t kRepeats = 4;
// Distant stores are slower, so a vector that is cheap to gather is stored fewer times.
constexpr int64_t kCheapRepeats = 2;
// Threads take one vector each until there are this many blocks.
constexpr int64_t kBusyBlocks = 2048;
// Vectors in a cache line: a spacing that is a multiple keeps every warp on whole lines.
constexpr int64_t kLine = 8;

// The number of vectors after which the output repeats itself, or 0.
int64_t period(const Layout& layout, int per_vector) {
  const int outermost = layout.rank() - 1;
  if (layout.stride(outermost) != 0) return 0;
  return std::lcm(layout.elements() / layout.size(outermost), kLine * per_vector) / per_vector;
}

}  // namespace

Plan make_plan(Shape source, Shape target, int element_bytes, device::Gpu gpu) {
  Plan plan{};
  plan.word_bytes = least(element_bytes, 8);
  const int64_t words_per_element = element_bytes / plan.word_bytes;
  std::vector<int64_t> from(source.begin(), source.end()), to(target.begin(), target.end());
  from.push_back(words_per_element);
  to.push_back(words_per_element);
  plan.layout = Layout::broadcast(from, to);
  plan.words = Shape(to).elements();

  plan.slabs = find_slabs(plan.layout, plan.word_bytes, gpu.multiprocessors);
  if (plan.slabs) {
    plan.grid = {plan.slabs->blocks(), Slabs::kThreads, plan.slabs->shared_bytes};
    return plan;
  }

  const int per_vector = kVectorBytes / plan.word_bytes;
  const int64_t vectors = ceil_div(plan.words, per_vector);
  const int64_t spare = vectors / (kBusyBlocks * kThreads);
  const int64_t cycle = period(plan.layout, per_vector);
  plan.periodic = cycle != 0 && 2 * cycle <= vectors;
  const bool cheap = plan.layout.size(0) >= kWarp * per_vector;
  plan.repeats =
      clamped(spare, 1,
              plan.periodic ? least(cheap ? kCheapRepeats : kRepeats, vectors / cycle) : kRepeats);
  const int64_t spacing = plan.periodic ? round_up(kThreads, cycle) : kThreads;
  plan.spacing = Divider(spacing);
  plan.grid = {ceil_div(ceil_div(vectors, spacing * plan.repeats) * spacing, kThreads), kThreads};
  return plan;
}

}  // namespace jax_ops::broadcast
