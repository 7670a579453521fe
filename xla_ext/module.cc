// The Python module: the handlers by name, and what lowering and tuning ask of the plans.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "ffi/direct_call.h"
#include "ops/conv/dense/route.h"
#include "ops/conv/depthwise/route.h"
#include "ops/conv/depthwise/sm90_banded/plan.h"
#include "ops/reduce/plan.h"
#include "targets.h"

namespace py = pybind11;

namespace jax_ops {
namespace {

// The steps of a convolution's call or, if `every`, each plan that could run it alone.
std::vector<Candidate> plans(std::string_view target, DirectCall& call, Gpu gpu, bool every) {
  const auto answer = [&](const auto& job) -> std::vector<Candidate> {
    if (every) return candidates(job.problem);
    const auto& steps = route(job.problem, call.text("plan"));
    return {steps.begin(), steps.end()};
  };
  static const std::map<std::string_view, Pass> kDense = {
      {"jax_ops_dense_v1", Pass::kFprop},
      {"jax_ops_dense_input_gradient_v1", Pass::kDgrad},
      {"jax_ops_dense_weight_gradient_v1", Pass::kWgrad},
      {"jax_ops_dense_backward_v1", Pass::kBackward}};
  call.stream.only_loads = true;  // its buffers lie nowhere
  if (kDense.contains(target)) return answer(dense::read(call, kDense.at(target), gpu));
  if (target == "jax_ops_depthwise_v1") return answer(depthwise::read_forward(call, gpu));
  require(target == "jax_ops_depthwise_backward_v1", target, " has no plans to choose from");
  return answer(depthwise::read_backward(call, gpu));
}

// Some plans of one family, which a fit estimates again and again.
struct Sample {
  std::vector<Candidate> plans;

  py::array_t<double> cycles(const std::vector<double>& rates) const {
    py::array_t<double> each(plans.size());
    for (size_t i = 0; i < plans.size(); ++i) each.mutable_at(i) = plans[i].cycles(rates);
    return each;
  }
};

template <Handler* kHandler, Stage kStage>
py::capsule capsule() {
  return py::capsule(reinterpret_cast<void*>(&entry<kHandler, kStage>));
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  using enum Stage;
  py::dict host_targets, device_targets;
#define ADD_HOST(name, op, handler) host_targets[name] = capsule<op::handler, kOnHost>();
  JAX_OPS_HOST_TARGETS(ADD_HOST)
#ifndef JAX_OPS_WITHOUT_KERNELS
  static std::map<std::string_view, Handler*> handlers;
#define ADD_DEVICE(name, op, handler)                                                    \
  handlers[name] = op::handler,                                                          \
  device_targets[name] = py::dict(py::arg("initialize") = capsule<op::handler, kLoad>(), \
                                  py::arg("execute") = capsule<op::handler, kOnDevice>());
  JAX_OPS_DEVICE_TARGETS(ADD_DEVICE)
  module.def("driver_version", &device::driver_version);
  module.def("gpu_of", &device::gpu_of);
  module.attr("toolkit_version") = device::toolkit_version();
  module.attr("machine_code") = std::vector<int>{JAX_OPS_MACHINE_CODE};
  module.def("synchronize", &device::synchronize);
  module.def("run", [](std::string_view target, DirectCall& call) {
    call.stream = {};
    handlers.at(target)(call);
  });
#endif
  module.attr("host_targets") = host_targets;
  module.attr("device_targets") = device_targets;

  module.def("reduce_workspace", &reduce::workspace_bytes);
  module.def("fprop_workspace", &dense::fprop_workspace_bytes);
  module.def("wgrad_workspace", &dense::wgrad_workspace_bytes);
  module.def("depthwise_workspace", &depthwise::workspace_bytes);
  module.attr("max_split") = depthwise::kMaxSplit;
  module.attr("least_long_width") = depthwise::sm90_banded::kLeastLongWidth;
  module.attr("same_bits_width") = depthwise::kSameBitsWidth;
  module.attr("tiled_stride") = depthwise::kMaxTiledStride;

  py::class_<Gpu>(module, "Gpu").def(py::init<int, int, int, bool>()).def("astuple", [](Gpu gpu) {
    return std::tuple(gpu.multiprocessors, gpu.shared_bytes, gpu.max_cluster, gpu.is_hopper);
  });
  py::class_<DirectCall>(module, "Call")
      .def(py::init<std::vector<DirectCall::Slot>, std::vector<DirectCall::Slot>,
                    DirectCall::Attributes>());
  py::class_<Candidate>(module, "Plan")
      .def_property_readonly("label", [](const Candidate& plan) { return plan.label.text(); })
      .def_property_readonly("cycles", [](const Candidate& plan) { return plan.cycles({}); });
  py::class_<Sample>(module, "Sample")
      .def(py::init<std::vector<Candidate>>())
      .def("cycles", &Sample::cycles);
  module.def("plans", &plans);
}

}  // namespace jax_ops
