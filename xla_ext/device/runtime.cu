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

int shared_limit() {
  int device = 0, bytes = 0;
  check(cudaGetDevice(&device), "cudaGetDevice");
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
        "asking for the shared-memory limit");
  return bytes;
}

int driver_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

}  // namespace jax_ops::device
