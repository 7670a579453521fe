// From a call to the plans that run it.
#pragma once

#include "ffi/call.h"
#include "ops/conv/dense/problem.h"
#include "ops/conv/select.h"

namespace jax_ops::dense {

struct Job {
  Problem problem;
  Arguments arguments;
};

// Checks the call of a pass.
Job read(const Call&, Pass, Gpu);

// The steps run in turn. There are none if there is nothing to compute.
using Route = std::vector<Step<Problem, Arguments>>;
const Route& route(const Problem&, std::string_view wish);

// Every plan that does the whole of it alone.
std::vector<Candidate> candidates(const Problem&);

}  // namespace jax_ops::dense
