// The only chooser: it lists the families' plans, scores them, and picks.
#pragma once

#include <cstring>
#include <span>
#include <type_traits>

#include "base/error.h"
#include "ops/conv/wish.h"

namespace jax_ops {

// Lower is better, and the scores of a route's steps add up.
struct Score {
  int rank = 0;  // in the wish
  double cost = 0;

  Score operator+(Score other) const { return {rank + other.rank, cost + other.cost}; }
  auto operator<=>(const Score&) const = default;
};

// A plan, whatever its family.
struct Candidate {
  Label label;
  Score score;
  // Under the rates of rates.h if given none, and otherwise under the family's in their order
  // there.
  std::function<double(std::span<const double>)> cycles;
};

template <typename Problem, typename Arguments>
struct Step : Candidate {
  Problem problem;
  std::function<void(device::Stream, const Arguments&)> launch;
};

template <typename Problem, typename Arguments, typename... Families>
struct Selector {
  using Choice = Step<Problem, Arguments>;

  static std::optional<Choice> best(const Problem& problem, const Wish& wish) {
    std::optional<Choice> best;
    (list<Families>(problem, wish,
                    [&](Score score, auto make) {
                      if (!best || score < best->score) best = make();
                    }),
     ...);
    return best;
  }

  static void list_all(const Problem& problem, std::vector<Candidate>& all) {
    (list<Families>(problem, Wish(""), [&](Score, auto make) { all.push_back(make()); }), ...);
  }

 private:
  template <typename Family, typename Take>
  static void list(const Problem& problem, const Wish& wish, Take take) {
    using Rates = typename Family::Rates;
    static constexpr Rates kRates;
    if ((Family::kArch == Arch::kSm90aOnly && !problem.gpu.is_hopper) ||
        !wish.admits(Family::kName))
      return;
    if (problem.is_fused() && !Fuses<Family>) return;
    Family::candidates(problem, [&](const typename Family::Plan& plan) {
      const Label label{Family::kName, problem.pass, Family::traits(plan)};
      const std::optional<int> rank = wish.rank(label);
      if (!rank) return;
      const double estimate = Family::work(problem, plan, kRates).cycles();
      const Score score{
          *rank, estimate < kLastResort.serial ? wish.lot(label).value_or(estimate) : estimate};
      take(score, [&] {
        const auto cycles = [=](std::span<const double> given) {
          Rates rates;
          require(given.empty() || given.size_bytes() == sizeof(rates),
                  "these are not the rates of ", Family::kName);
          if (!given.empty())
            std::memcpy(static_cast<void*>(&rates), given.data(), given.size_bytes());
          return Family::work(problem, plan, rates).cycles();
        };
        Choice choice{{label, score, cycles}, problem};
#ifndef JAX_OPS_WITHOUT_KERNELS
        choice.launch = [plan](device::Stream stream, const Arguments& arguments) {
          Family::launch(stream, plan, arguments);
        };
#endif
        return choice;
      });
    });
  }
};

}  // namespace jax_ops
