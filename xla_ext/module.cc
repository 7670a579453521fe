// The Python module: the handlers by name, and what lowering needs to ask of the plans.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "ops/dense/route.h"
#include "ops/depthwise/plan.h"
#include "ops/reduce/plan.h"
#include "targets.h"

namespace py = pybind11;
namespace ops = jax_ops;

// Of a layer with no groups. The two 16-bit types take as long as each other.
static std::array<double, 4> dense_microseconds(std::array<int64_t, 6> sizes,
                                                std::array<int64_t, 3> steps, bool channels_last,
                                                int element_bytes) {
  const auto [batch, channels, outs, length, out_length, width] = sizes;
  const auto [stride, dilation, pad] = steps;
  const auto type = element_bytes == 2 ? ops::Type::kBF16 : ops::Type::kF32;
  return ops::dense::estimate_microseconds({1, batch, channels, outs, length, out_length, width,
                                            stride, dilation, pad, channels_last, type,
                                            element_bytes});
}

template <ops::Handler* kHandler, ops::Stage kStage>
static py::capsule capsule() {
  return py::capsule(reinterpret_cast<void*>(&ops::entry<kHandler, kStage>));
}

PYBIND11_MODULE(_native, module) {
  using enum ops::Stage;
  py::dict host_targets, device_targets;
#define ADD_HOST(name, op, handler) host_targets[name] = capsule<ops::op::handler, kOnHost>();
  JAX_OPS_HOST_TARGETS(ADD_HOST)
#ifdef JAX_OPS_CUDA
#define ADD_DEVICE(name, op, handler)                                                         \
  device_targets[name] = py::dict(py::arg("initialize") = capsule<ops::op::handler, kLoad>(), \
                                  py::arg("execute") = capsule<ops::op::handler, kOnDevice>());
  JAX_OPS_DEVICE_TARGETS(ADD_DEVICE)
  module.def("driver_version", &ops::device::driver_version);
#endif
  module.attr("host_targets") = host_targets;
  module.attr("device_targets") = device_targets;
  module.def("reduce_workspace", &ops::reduce::workspace_bytes);
  module.def("product_workspace", &ops::dense::product_workspace_bytes);
  module.def("correlation_workspace", &ops::dense::correlation_workspace_bytes);
  module.attr("thin_terms") = ops::dense::kThinTerms;
  module.attr("slim_channels") = ops::dense::kSlimColumns;
  module.attr("relay_sums") = ops::dense::kRelaySums;
  module.attr("tiled_stride") = ops::depthwise::kMaxTiledStride;
  module.def("dense_microseconds", &dense_microseconds);
  module.def("depthwise_workspace", &ops::depthwise::workspace_bytes);
}
