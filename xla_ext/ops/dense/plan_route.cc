#include <cmath>

#include "ops/dense/route.h"

namespace jax_ops::dense {
namespace {

constexpr Gpu kH100{kHopperSharedBytes, true};
// Plans were timed on small whole numbers, at 1,750. Random ones take more power and run slower.
constexpr double kCyclesOfMicrosecond = 1620;
// Where the resident kernel serves, it takes about this much of the tiled one's time.
constexpr double kResidentShare = 0.66;
// A product without taps only fills its result.
constexpr double kFillCycles = 2000, kFilledBytesOfCycle = 1500;

double cycles_of(const std::vector<ProductRoute>& routes) {
  double cycles = 0;
  for (const auto& [p, plan, own] : routes) {
    const double bytes = 1.0 * p.groups * p.batch * p.y.batch_stride * p.element_bytes;
    cycles += p.taps ? own : kFillCycles + bytes / kFilledBytesOfCycle;
  }
  return cycles;
}

void consider_ring(ProductRoute& best, const Product& p, int64_t workspace_bytes, Gpu gpu) {
  const auto ring = gpu.is_hopper ? plan_ring(p, workspace_bytes, gpu.shared_bytes) : std::nullopt;
  if (ring && ring->cycles < best.cycles) best = {p, *ring, ring->cycles};
}

}  // namespace

ProductRoute route(const Product& p, int64_t workspace_bytes, Gpu gpu) {
  ProductRoute best{p, General{}, INFINITY};
  const auto part = folded(p);
  if (const auto plan =
          part ? plan_product(*part, workspace_bytes, gpu.shared_bytes) : std::nullopt) {
    best = {*part, *plan, plan->cycles};
  } else {
    if (const auto whole = plan_product(p, workspace_bytes, gpu.shared_bytes))
      best = {p, *whole, whole->cycles};
    if (const auto resident = plan_resident(p, workspace_bytes, gpu.shared_bytes))
      best = {p, *resident, kResidentShare * best.cycles};
  }
  consider_ring(best, p, workspace_bytes, gpu);
  const auto small = plan_small(&p, nullptr, gpu.shared_bytes);
  return small && small->cycles < best.cycles ? ProductRoute{p, *small, small->cycles} : best;
}

CorrelationRoute route(const Correlation& c, int64_t max_parts, Gpu gpu) {
  CorrelationRoute best{General{}, INFINITY};
  if (const auto plan = plan_correlation(c, max_parts, gpu.shared_bytes))
    best = {*plan, plan->cycles};
  const auto ring = gpu.is_hopper ? plan_ring(c, max_parts, gpu.shared_bytes) : std::nullopt;
  if (ring && ring->cycles < best.cycles) best = {*ring, ring->cycles};
  const auto small = plan_small(nullptr, &c, gpu.shared_bytes);
  return small && small->cycles < best.cycles ? CorrelationRoute{*small, small->cycles} : best;
}

std::vector<ProductRoute> route_transposed(const Product& p, int64_t workspace_bytes, Gpu gpu) {
  if (const auto whole = transposed_at_once(p, p.y, p.x)) {
    ProductRoute best{*whole, General{}, INFINITY};
    if (const auto plan = plan_product(*whole, workspace_bytes, gpu.shared_bytes))
      best = {*whole, *plan, plan->cycles};
    consider_ring(best, *whole, workspace_bytes, gpu);
    if (best.cycles < INFINITY) return {best};
  }
  std::vector<ProductRoute> routes;
  for (const Product& part : transposed(p, p.y, p.x))
    routes.push_back(route(part, workspace_bytes, gpu));
  return routes;
}

std::optional<SmallPlan> route_backward(const Product& p, const Correlation& c,
                                        int64_t workspace_bytes, int64_t max_parts, Gpu gpu) {
  const std::vector<Product> parts = transposed(p, p.y, p.x);
  const auto both = parts.size() == 1 ? plan_small(&parts[0], &c, gpu.shared_bytes) : std::nullopt;
  if (!both) return {};
  const double apart =
      route(parts[0], workspace_bytes, gpu).cycles + route(c, max_parts, gpu).cycles;
  return both->cycles < apart ? both : std::nullopt;
}

std::array<double, 3> estimate_microseconds(const Convolution& conv) {
  Product p = product_of(conv, 1);
  p.weight.type = p.type;
  const auto room = [&](int64_t outs, int64_t channels) {
    return product_workspace_bytes(1, outs, channels, p.taps, p.element_bytes);
  };
  const int64_t sums = p.outs * p.channels * p.taps;
  const Correlation c{p, p.y, {{{nullptr, p.type, sums}}}};
  const int64_t max_parts = reduce::parts_that_fit(
      correlation_workspace_bytes(p.batch * p.count, sums, false), sums, p.type);
  return {route(p, room(p.outs, p.channels), kH100).cycles / kCyclesOfMicrosecond,
          cycles_of(route_transposed(p, room(p.channels, p.outs), kH100)) / kCyclesOfMicrosecond,
          route(c, max_parts, kH100).cycles / kCyclesOfMicrosecond};
}

}  // namespace jax_ops::dense
