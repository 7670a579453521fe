// From a call to the plan that runs it.
#pragma once

#include "ffi/call.h"
#include "ops/conv/depthwise/problem.h"
#include "ops/conv/select.h"

namespace jax_ops::depthwise {

struct Job {
  Problem problem;
  Arguments arguments;
};

// These check the call.
Job read_forward(const Call&, Gpu);
Job read_backward(const Call&, Gpu);

// One step, or none if there is nothing to compute.
using Route = std::vector<Step<Problem, Arguments>>;
const Route& route(const Problem&, std::string_view wish);

std::vector<Candidate> candidates(const Problem&);

}  // namespace jax_ops::depthwise
