#include <cmath>

#include "ops/dense/route.h"

namespace jax_ops::dense {
namespace {

constexpr Gpu kH100{kHopperSharedBytes, true};
// Plans were timed on small whole numbers, at 1,750. Random ones take more power and run slower.
constexpr double kCyclesOfMicrosecond = 1620;
// Where the resident kernel serves, it takes about this much of the tiled one's time.
constexpr double kResidentShare = 0.66;
// With more, the fan kernel is faster than the thin one that makes both gradients.
constexpr int64_t kMostOutsOverFan = 128;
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

template <typename Plan>
void consider(ProductRoute& best, const Product& p, const std::optional<Plan>& plan) {
  if (plan && plan->cycles < best.cycles) best = {p, *plan, plan->cycles};
}

template <typename Plan>
void consider(CorrelationRoute& best, const std::optional<Plan>& plan) {
  if (plan && plan->cycles < best.cycles) best = {*plan, plan->cycles};
}

// For a convolution, or some phases of a transposed one.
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
  if (gpu.is_hopper) consider(best, p, plan_ring(p, workspace_bytes, gpu.shared_bytes));
  if (gpu.is_hopper) consider(best, p, plan_relay(p, gpu.shared_bytes));
  consider(best, p, plan_small(&p, nullptr, gpu.shared_bytes));
  consider(best, p, plan_spread(p));
  consider(best, p, plan_gather(p, gpu.shared_bytes));
  return best;
}

std::vector<ProductRoute> route_phases(const Product& p, int64_t workspace_bytes, Gpu gpu) {
  if (const auto whole = transposed_at_once(p, p.y, p.x)) {
    ProductRoute best{*whole, General{}, INFINITY};
    consider(best, *whole, plan_product(*whole, workspace_bytes, gpu.shared_bytes));
    if (gpu.is_hopper) consider(best, *whole, plan_ring(*whole, workspace_bytes, gpu.shared_bytes));
    if (best.cycles < INFINITY) return {best};
  }
  std::vector<ProductRoute> routes;
  for (const Product& part : transposed(p, p.y, p.x))
    routes.push_back(route(part, workspace_bytes, gpu));
  return routes;
}

}  // namespace

ProductRoute route_forward(const Product& p, int64_t workspace_bytes, Gpu gpu) {
  ProductRoute best = route(p, workspace_bytes, gpu);
  if (gpu.is_hopper) consider(best, p, plan_slim(p, gpu.shared_bytes));
  return best;
}

CorrelationRoute route(const Correlation& c, int64_t max_parts, Gpu gpu) {
  CorrelationRoute best{General{}, INFINITY};
  consider(best, plan_correlation(c, max_parts, gpu.shared_bytes));
  if (gpu.is_hopper) consider(best, plan_ring(c, max_parts, gpu.shared_bytes));
  consider(best, plan_small(nullptr, &c, gpu.shared_bytes));
  consider(best, plan_gather(c, max_parts, gpu.shared_bytes));
  return best;
}

std::vector<ProductRoute> route_transposed(const Product& p, int64_t workspace_bytes, Gpu gpu) {
  const std::vector<ProductRoute> routes = route_phases(p, workspace_bytes, gpu);
  ProductRoute whole{p, General{}, cycles_of(routes)};
  consider(whole, p, plan_gather_transposed(p, nullptr, INT32_MAX, gpu.shared_bytes));
  if (gpu.is_hopper) consider(whole, p, plan_slim_transposed(p, nullptr, 0, gpu.shared_bytes));
  return std::holds_alternative<General>(whole.plan) ? routes : std::vector{whole};
}

BackwardRoute route_backward(const Product& p, const Correlation& c, int64_t workspace_bytes,
                             int64_t max_parts, Gpu gpu) {
  double cycles =
      cycles_of(route_transposed(p, workspace_bytes, gpu)) + route(c, max_parts, gpu).cycles;
  BackwardRoute best;
  const auto offer = [&](const auto& plan) {
    if (plan && plan->cycles < cycles) best = *plan, cycles = plan->cycles;
  };
  const std::vector<Product> parts = transposed(p, p.y, p.x);
  if (parts.size() == 1) offer(plan_small(&parts[0], &c, gpu.shared_bytes));
  if (gpu.is_hopper) offer(plan_slim_transposed(p, &c, max_parts, gpu.shared_bytes));
  if (gpu.is_hopper) offer(plan_relay_backward(p, c, max_parts, gpu.shared_bytes));
  const auto fan = plan_fan(c, max_parts, gpu.shared_bytes);
  if (!fan || c.outs <= kMostOutsOverFan)
    offer(plan_gather_transposed(p, &c, max_parts, gpu.shared_bytes));
  return fan && std::holds_alternative<std::monostate>(best) ? *fan : best;
}

std::array<double, 4> estimate_microseconds(const Convolution& conv) {
  Product p = product_of(conv, 1);
  p.weight.type = p.type;
  const auto room = [&](int64_t outs, int64_t channels) {
    return product_workspace_bytes(1, outs, channels, p.taps, p.element_bytes);
  };
  const int64_t sums = p.outs * p.channels * p.taps;
  const Correlation c{p, p.y, {{{nullptr, p.type, sums}}}};
  const int64_t max_parts = reduce::parts_that_fit(
      correlation_workspace_bytes(p.batch * p.count, sums, false), sums, p.type);
  const auto slim = plan_slim_transposed(p, &c, max_parts, kH100.shared_bytes);
  const auto relay = plan_relay_backward(p, c, max_parts, kH100.shared_bytes);
  return {route_forward(p, room(p.outs, p.channels), kH100).cycles / kCyclesOfMicrosecond,
          cycles_of(route_transposed(p, room(p.channels, p.outs), kH100)) / kCyclesOfMicrosecond,
          route(c, max_parts, kH100).cycles / kCyclesOfMicrosecond,
          (slim    ? slim->cycles
           : relay ? relay->cycles
                   : INFINITY) /
              kCyclesOfMicrosecond};
}

}  // namespace jax_ops::dense
