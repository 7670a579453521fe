// What a family of kernels declares. docs/internals/families.md says how to add one.
//
//   struct Family {
//     static constexpr std::string_view kName;  // that of its folder
//     static constexpr Arch kArch;              // CMake reads this from the folder's plan.h
//     static constexpr bool kFuses;             // optional: it is shown fused problems too
//     using Plan, Rates;
//     static void candidates(const Problem&, Emit<Plan>);  // none: it cannot
//     static Traits traits(const Plan&);
//     static Work work(const Problem&, const Plan&, const Rates&);
//     static void launch(device::Stream, const Plan&, const Arguments&);
//   };
#pragma once

#include <array>
#include <cmath>
#include <functional>
#include <string_view>

#include "device/runtime.h"
#include "ops/conv/problem.h"

namespace jax_ops {

using device::Gpu;

// Whether a family has no build for Hopper's own instructions, has one too, or runs only that.
enum class Arch { kPortable, kSm90aToo, kSm90aOnly };

template <typename Family>
concept Fuses = Family::kFuses;

template <typename Plan>
using Emit = const std::function<void(const Plan&)>&;

// What tells a plan from the others of its family, for a name that tests and measurements can hold.
struct Traits {
  struct Trait {
    std::string_view name;
    int64_t value;
  };

  std::string_view kernel;  // if the family has several for a pass
  std::array<Trait, 9> values;
};

// In cycles of an H100: what nothing hides, and what each of some resources is busy for.
struct Work {
  double serial;
  std::array<double, 7> busy = {};
  double power = 3;  // the higher, the better the resources overlap

  double cycles() const {
    double total = 0;
    for (const double own : busy)
      total += own * own * (power > 2 ? own : 1) * (power > 3 ? own : 1);
    return serial + std::pow(total, 1 / power);
  }
};

// For a family that has no rival, or must lose to every one.
struct NoRates {};
inline constexpr Work kLastResort{1e12};

}  // namespace jax_ops
