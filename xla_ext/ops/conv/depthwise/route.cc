#include "ops/conv/depthwise/route.h"

#include "base/remembered.h"
#include "ops/conv/depthwise/families.h"

namespace jax_ops::depthwise {
namespace {

Route find_route(const Problem& problem, const std::string& wish) {
  if (problem.is_empty) return {};
  const auto step = Families::best(problem, Wish(wish));
  require(step.has_value(), wish.empty() ? "the convolution is too large" : "no plan meets ", wish);
  return {*step};
}

}  // namespace

const Route& route(const Problem& problem, std::string_view wish) {
  return remembered<find_route>(problem, std::string(wish));
}

std::vector<Candidate> candidates(const Problem& problem) {
  std::vector<Candidate> all;
  if (!problem.is_empty) Families::list_all(problem, all);
  return all;
}

}  // namespace jax_ops::depthwise
