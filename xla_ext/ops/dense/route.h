// Which kernel runs a computation: of those that can, the one that is estimated to be fastest.
#pragma once

#include <array>
#include <variant>

#include "ops/dense/relay_plan.h"
#include "ops/dense/ring_plan.h"
#include "ops/dense/slim_plan.h"
#include "ops/dense/thin_plan.h"

namespace jax_ops::dense {

// What the routes depend on.
struct Gpu {
  int shared_bytes;
  bool is_hopper;
};

// The kernel that needs no plan.
struct General {};

struct ProductRoute {
  Product product;
  std::variant<General, SmallPlan, ResidentPlan, ProductPlan, RingProductPlan, SpreadPlan,
               GatherPlan, SlimPlan, RelayPlan>
      plan;
  double cycles;
};

struct CorrelationRoute {
  std::variant<General, SmallPlan, CorrelationPlan, RingCorrelationPlan, GatherPlan> plan;
  double cycles;
};

ProductRoute route_forward(const Product&, int64_t workspace_bytes, Gpu);
CorrelationRoute route(const Correlation&, int64_t max_parts, Gpu);

// `p` is the convolution from dx to dy. The routes run in turn.
std::vector<ProductRoute> route_transposed(const Product& p, int64_t workspace_bytes, Gpu);

// One kernel for both gradients, or none if their own routes are faster.
using BackwardRoute =
    std::variant<std::monostate, SmallPlan, FanPlan, GatherPlan, SlimPlan, RelayPlan>;
BackwardRoute route_backward(const Product& p, const Correlation&, int64_t workspace_bytes,
                             int64_t max_parts, Gpu);

// What an H100 would take for a layer with one set, and float32 as TF32: for y, for dx, for
// dweight, and for both gradients in the slim or the relay kernel, or infinity if neither can.
std::array<double, 4> estimate_microseconds(const Convolution&);

}  // namespace jax_ops::dense
