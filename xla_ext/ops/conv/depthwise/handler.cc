#include "ops/conv/depthwise/route.h"

namespace jax_ops::depthwise {
namespace {

void run(const Call& call, const Job& job) {
  const Route& steps = route(job.problem, call.text("plan"));
  if (!steps.empty()) return steps[0].launch(call.stream, job.arguments);
  for (const Buffer& result : call.results)
    device::fill_zero(call.stream, result.data, result.bytes());
}

}  // namespace

void handle_forward(const Call& call) { run(call, read_forward(call, device::current_gpu())); }
void handle_backward(const Call& call) { run(call, read_backward(call, device::current_gpu())); }

}  // namespace jax_ops::depthwise
