// The host twin of xla_ext/device/launch.cuh.
#pragma once

#include <typeinfo>

#include "base/error.h"
#include "device/runtime.h"
#include "scheduler.h"

namespace jax_ops::device {

// Every instantiation enrols when the library loads, so a test can see which never ran.
template <typename Kernel>
inline int64_t* const launch_count = emulator::enrol(typeid(Kernel).name(), sizeof(Kernel));

template <typename Kernel>
void launch(Stream stream, Grid grid, const Kernel& kernel) {
  if (grid.blocks == 0) return;
  require(0 < grid.blocks && grid.blocks <= INT32_MAX, "a grid of ", grid.blocks,
          " blocks is too large");
  if (grid.threads < 1 || grid.threads > Kernel::kThreads ||
      grid.shared_bytes > emulator::gpu.shared_bytes) {
    throw std::runtime_error("the launch exceeds the kernel's bounds");
  }
  if (grid.cluster > emulator::gpu.max_cluster || grid.blocks % grid.cluster)
    throw std::runtime_error("this GPU cannot make such clusters");
  if (int{sizeof(Kernel)} > max_parameter_bytes())
    throw std::runtime_error("the kernel's parameters are too large for this driver");
  if (NeedsHopper<Kernel> && !emulator::gpu.is_hopper)
    throw std::runtime_error("a plan chose a kernel that would trap on this GPU");
  if (stream.only_loads) return void(emulator::loaded.insert(launch_count<Kernel>));
  if (!emulator::loaded.contains(launch_count<Kernel>))
    throw std::runtime_error("a kernel would be loaded at its launch");
  emulator::run_grid(
      grid, [](const void* self) { (*static_cast<const Kernel*>(self))(); }, &kernel,
      launch_count<Kernel>);
}

}  // namespace jax_ops::device
