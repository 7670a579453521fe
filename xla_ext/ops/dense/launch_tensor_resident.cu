#include "ops/dense/launch.cuh"
#include "ops/dense/resident.cuh"

namespace jax_ops::dense {

void launch(device::Stream stream, const Product& p, const ResidentPlan& plan, void* workspace) {
  pack_weights(stream, p, plan, kResidentColumns[plan.shape], workspace);
  visit_index<std::size(kResidentColumns)>(plan.shape, [&]<typename Index>(Index) {
    const auto run = [&]<typename T>(T) {
      using Kernel = ResidentProduct<T, kResidentColumns[Index::value]>;
      Kernel kernel{p, plan, static_cast<const char*>(workspace)};
      use_boxes(kernel.plan, kernel.plan.input.boxes, plan.input.segments,
                device::runs_on_hopper<Kernel>(), kernel.x_map, p, p.x, p.channels);
      device::launch(stream, plan.grid, kernel);
    };
    p.type == Type::kF16 ? run(f16{}) : run(bf16{});
  });
}

}  // namespace jax_ops::dense
