// The Python module: the handlers by name, and what lowering needs to ask of the plans.
#include <pybind11/pybind11.h>

#include "ops/dense/plan.h"
#include "ops/depthwise/plan.h"
#include "ops/reduce/plan.h"
#include "targets.h"

namespace py = pybind11;

PYBIND11_MODULE(_native, module) {
  namespace ops = jax_ops;
#define ADD(name, op, handler) \
  targets[name] = py::capsule(reinterpret_cast<void*>(&ops::entry<ops::op::handler, kSide>));
  {
    constexpr auto kSide = ops::Side::kHost;
    py::dict targets;
    JAX_OPS_HOST_TARGETS(ADD)
    module.attr("host_targets") = targets;
  }
  {
    py::dict targets;
#ifdef JAX_OPS_CUDA
    constexpr auto kSide = ops::Side::kDevice;
    JAX_OPS_DEVICE_TARGETS(ADD)
    module.def("driver_version", &ops::device::driver_version);
#endif
    module.attr("device_targets") = targets;
  }
  module.def("reduce_workspace", &ops::reduce::workspace_bytes);
  module.def("product_workspace", &ops::dense::product_workspace_bytes);
  module.def("correlation_workspace", &ops::dense::correlation_workspace_bytes);
  module.def("depthwise_workspace", &ops::depthwise::workspace_bytes);
}
