#include <map>

#include "device/launch.cuh"

namespace jax_ops::device {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  // The runtime also keeps the error for the next caller that asks; this one has been reported.
  cudaGetLastError();
  throw std::runtime_error(std::string(action) + " failed: " + cudaGetErrorString(status));
}

void fill_zero(Stream stream, void* data, int64_t bytes) {
  if (bytes == 0 || stream.only_loads) return;
  check(cudaMemsetAsync(data, 0, bytes, reinterpret_cast<cudaStream_t>(stream.handle)),
        "cudaMemsetAsync");
}

struct Probe {
  static constexpr int kThreads = 1, kMinBlocks = 1;
  __device__ void operator()() const {}
};

Gpu current_gpu() {
  int device = 0;
  check(cudaGetDevice(&device), "cudaGetDevice");
  thread_local std::map<int, Gpu> known;
  if (const auto found = known.find(device); found != known.end()) return found->second;
  int bytes = 0;
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
        "asking for the shared-memory limit");
  return known[device] = {bytes, attributes_of<Probe>().ptxVersion == 90};
}

void synchronize() { check(cudaDeviceSynchronize(), "a kernel"); }

int driver_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

}  // namespace jax_ops::device
