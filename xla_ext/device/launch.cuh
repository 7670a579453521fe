// Kernel launches. The host twin is tests/emulator/device/launch.cuh.
//
// A kernel is a struct: its members are its parameters, operator() is its body, and kThreads and
// kMinBlocks are its launch bounds.
#pragma once

#include <cuda_runtime.h>

#include "base/error.h"
#include "device/runtime.h"

namespace jax_ops::device {

void check(cudaError_t status, const char* action);

// __grid_constant__ lets a kernel index its tables in place, with no copy to local memory.
template <typename Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kMinBlocks)
    run(const __grid_constant__ Kernel kernel) {
  if constexpr (NeedsHopper<Kernel> && !kBuildsHopper) {
    __trap();
  } else {
    kernel();
  }
}

// Asking for them loads the kernel on the current device.
template <typename Kernel>
cudaFuncAttributes attributes_of() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, &run<Kernel>), "loading a kernel");
  return attributes;
}

template <typename Kernel>
void launch(Stream stream, Grid grid, const Kernel& kernel) {
  if (grid.blocks == 0) return;
  require(grid.blocks <= INT32_MAX, "a grid of ", grid.blocks, " blocks is too large");
  if (stream.only_loads) return void(attributes_of<Kernel>());
  const void* function = reinterpret_cast<const void*>(&run<Kernel>);
  if (grid.shared_bytes > 48 * 1024) {
    // The limit belongs to the current device, so it is raised each time, and always to the same
    // value, so that concurrent callers cannot lower it for each other.
    check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               current_gpu().shared_bytes),
          "raising the shared-memory limit");
  }
  void* arguments[] = {const_cast<Kernel*>(&kernel)};
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {unsigned(grid.cluster), 1, 1};
  const cudaLaunchConfig_t config{dim3(grid.blocks),
                                  dim3(grid.threads),
                                  size_t(grid.shared_bytes),
                                  reinterpret_cast<cudaStream_t>(stream.handle),
                                  &cluster,
                                  grid.cluster > 1};
  check(cudaLaunchKernelExC(&config, function, arguments), "the kernel launch");
}

}  // namespace jax_ops::device
