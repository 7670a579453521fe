#include "ops/conv/dense/route.h"

#include "base/remembered.h"
#include "ops/conv/dense/families.h"

namespace jax_ops::dense {
namespace {

using Way = std::optional<Route>;  // empty if no plan meets the wish

Score score_of(const Route& route) {
  Score total;
  for (const Candidate& step : route) total = total + step.score;
  return total;
}

Way better(const Way& a, const Way& b) { return a && (!b || score_of(*a) < score_of(*b)) ? a : b; }

Way joined(Way a, const Way& b) {
  if (!a || !b) return {};
  a->insert(a->end(), b->begin(), b->end());
  return a;
}

Way alone(const Problem& problem, const Wish& wish) {
  const auto step = Families::best(problem, wish);
  return step ? Way(Route{*step}) : Way();
}

Problem as_fprop(const Problem& dgrad, const Fprop& phases) {
  return {Pass::kFprop, phases, {}, dgrad.workspace_bytes, dgrad.gpu, dgrad.pullback};
}

Way by_phases(const Problem& dgrad, const Wish& wish) {
  Way at_once, each = Route{};
  if (const auto whole = dgrad_at_once(dgrad.fprop)) at_once = alone(as_fprop(dgrad, *whole), wish);
  if (at_once && score_of(*at_once).rank == 0) return at_once;
  for (const Fprop& phases : dgrad_phases(dgrad.fprop))
    each = joined(std::move(each), alone(as_fprop(dgrad, phases), wish));
  return better(at_once, each);
}

Way way_of(const Problem& problem, const Wish& wish) {
  const Fprop& p = problem.fprop;
  const bool has_x = p.instances * p.batch * p.x.batch_stride > 0,
             has_y = p.instances * p.batch * p.y.batch_stride > 0;
  const auto only = [&](Pass pass) {
    return way_of({pass, p, pass == Pass::kWgrad ? problem.wgrad : Wgrad{}, problem.workspace_bytes,
                   problem.gpu, problem.pullback},
                  wish);
  };
  if (problem.pass == Pass::kDgrad)
    return has_x ? better(alone(problem, wish), by_phases(problem, wish)) : Route{};
  if (!has_y) return Route{};
  if (problem.pass != Pass::kBackward) return alone(problem, wish);
  // dx comes last, so that the layer before finds some of it in L2.
  const Way apart = joined(only(Pass::kWgrad), only(Pass::kDgrad));
  return has_x ? better(alone(problem, wish), apart) : apart;
}

Route find_route(const Problem& problem, const std::string& wish) {
  const Way way = way_of(problem, Wish(wish));
  require(way.has_value(), "no plan meets ", wish);
  return *way;
}

}  // namespace

const Route& route(const Problem& problem, std::string_view wish) {
  return remembered<find_route>(problem, std::string(wish));
}

std::vector<Candidate> candidates(const Problem& problem) {
  std::vector<Candidate> all;
  Families::list_all(problem, all);
  if (problem.pass != Pass::kDgrad) return all;
  const auto whole = dgrad_at_once(problem.fprop);
  const std::vector<Fprop> phases = whole ? std::vector{*whole} : dgrad_phases(problem.fprop);
  if (phases.size() == 1) Families::list_all(as_fprop(problem, phases[0]), all);
  return all;
}

}  // namespace jax_ops::dense
