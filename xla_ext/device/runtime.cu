#include <algorithm>
#include <future>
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

// Of blocks that each fill a multiprocessor. A slice of a GPU may have too few for the usual 8.
static int largest_cluster(int shared_bytes) {
  const void* probe = reinterpret_cast<const void*>(&run<Probe>);
  check(cudaFuncSetAttribute(probe, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "raising the shared-memory limit");
  const cudaLaunchConfig_t config{dim3(kMaxCluster), dim3(1), size_t(shared_bytes)};
  int blocks = 0;
  check(cudaOccupancyMaxPotentialClusterSize(&blocks, probe, &config),
        "asking for the largest cluster");
  return std::clamp(blocks, 1, kMaxCluster);
}

static int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "cudaGetDevice");
  return device;
}

Gpu current_gpu() {
  const int device = current_device();
  thread_local std::map<int, Gpu> known;
  if (const auto found = known.find(device); found != known.end()) return found->second;
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, device), "asking for the GPU's limits");
    return value;
  };
  const int shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  const bool is_hopper = attributes_of<Probe>().ptxVersion == 90;
  return known[device] = {attribute(cudaDevAttrMultiProcessorCount), shared_bytes,
                          is_hopper ? largest_cluster(shared_bytes) : 1, is_hopper};
}

Gpu gpu_of(int device) {
  // Each thread has its own current device.
  const auto ask = [device] {
    check(cudaSetDevice(device), "cudaSetDevice");
    return current_gpu();
  };
  return std::async(std::launch::async, ask).get();
}

int max_parameter_bytes() {
  return driver_version() >= 12010 ? kMostParameterBytes : kLeastParameterBytes;
}

void synchronize() { check(cudaDeviceSynchronize(), "a kernel"); }

int driver_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

int toolkit_version() { return CUDART_VERSION; }

}  // namespace jax_ops::device
