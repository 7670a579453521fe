#include "ops/conv/dense/common/launch.cuh"
#include "ops/conv/dense/resident/fprop.cuh"

namespace jax_ops::dense::resident {

void Family::launch(device::Stream stream, const Plan& plan, const Arguments& arguments) {
  const Fprop& p = arguments.fprop;
  void* workspace = arguments.workspace;
  multistage::pack_weights(stream, p, plan, kResidentColumns[plan.shape], workspace);
  visit_index<std::size(kResidentColumns)>(plan.shape, [&]<typename Index>(Index) {
    const auto run = [&]<typename T>(T) {
      using Kernel = FpropKernel<T, kResidentColumns[Index::value]>;
      Kernel kernel{p, plan, static_cast<const char*>(workspace)};
      use_boxes(kernel.plan, kernel.plan.input.boxes, plan.input.segments,
                device::current_gpu().is_hopper, kernel.x_map, p, p.x, p.channels);
      device::launch(stream, plan.grid, kernel);
    };
    p.type == Type::kF16 ? run(f16{}) : run(bf16{});
  });
}

}  // namespace jax_ops::dense::resident
