#include "ops/conv/dense/route.h"

namespace jax_ops::dense {
namespace {

// A step gets the arrays of its own pass alone. A dgrad's phases go from dy to dx.
Arguments share_of(const Problem& step, Pass whole, const Arguments& all) {
  if (step.pass == whole || step.pass == Pass::kWgrad) return all;
  if (step.pass == Pass::kDgrad) return {all.fprop, {}, all.workspace, all.pullback};
  const Fprop& p = all.fprop;
  Fprop phases = step.fprop;
  phases.x.data = p.y.data, phases.y.data = p.x.data;
  phases.weight = p.weight, phases.epilogue = p.epilogue;
  phases.prologue = p.prologue, phases.sources = p.sources;
  return {phases, {}, all.workspace, all.pullback};
}

void run(const Call& call, Pass pass) {
  const auto [problem, arguments] = read(call, pass, device::current_gpu());
  const Route& steps = route(problem, call.text("plan"));
  // With no dy, the gradients are sums of nothing.
  for (size_t i = 0; steps.empty() && i + 1 < call.results.size(); ++i)
    device::fill_zero(call.stream, call.results[i].data, call.results[i].bytes());
  for (const auto& step : steps) step.launch(call.stream, share_of(step.problem, pass, arguments));
}

}  // namespace

void handle_forward(const Call& call) { run(call, Pass::kFprop); }
void handle_input_gradient(const Call& call) { run(call, Pass::kDgrad); }
void handle_weight_gradient(const Call& call) { run(call, Pass::kWgrad); }
void handle_backward(const Call& call) { run(call, Pass::kBackward); }

}  // namespace jax_ops::dense
