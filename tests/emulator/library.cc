// What Python loads: the handlers as CPU targets, the launch counts, and the runtime's host twin.
#include <cxxabi.h>

#include <cfenv>
#include <cmath>
#include <deque>
#include <string>

#include "buffers.h"
#include "scheduler.h"
#include "targets.h"

namespace emulator {
namespace {

// XLA has no initialize stage on CPU, so each call is rehearsed here.
template <jax_ops::Handler* kHandler>
void emulated(const jax_ops::Call& call) {
  constexpr jax_ops::Handler* kRehearsed = [](const jax_ops::Call& prepared) {
    loaded.clear();
    jax_ops::rehearse(kHandler, const_cast<jax_ops::Call&>(prepared));
    kHandler(prepared);
  };
  (sampled_accesses ? run_on_blank_buffers : run_on_copies)(kRehearsed,
                                                            const_cast<jax_ops::Call&>(call));
}

struct Target {
  const char* name;
  jax_ops::Entry* entry;
};

#define TARGET(name, op, handler) \
  {name, &jax_ops::entry<emulated<jax_ops::op::handler>, jax_ops::Stage::kOnHost>},
const Target kTargets[] = {JAX_OPS_DEVICE_TARGETS(TARGET)};

struct Enrolled {
  std::string name;
  int parameter_bytes;
  int64_t launches = 0;
};

std::deque<Enrolled>& kernels() {
  static std::deque<Enrolled> all;
  return all;
}

template <typename T>
T rounded_down(T a, T b, T c) {
  volatile T operand = a;  // keeps the arithmetic between the changes of mode
  std::fesetround(FE_DOWNWARD);
  volatile T result = std::fma(operand, b, c);
  std::fesetround(FE_TONEAREST);
  return result;
}

}  // namespace

int64_t* enrol(const char* mangled_name, int parameter_bytes) {
  char* name = abi::__cxa_demangle(mangled_name, nullptr, nullptr, nullptr);
  int64_t* count = &kernels().emplace_back(Enrolled{name, parameter_bytes}).launches;
  std::free(name);
  return count;
}

float fma_down(float a, float b, float c) { return rounded_down(a, b, c); }
double fma_down(double a, double b, double c) { return rounded_down(a, b, c); }

#pragma GCC visibility push(default)
extern "C" {
int target_count() { return std::size(kTargets); }
const char* target_name(int i) { return kTargets[i].name; }
void* target_entry(int i) { return reinterpret_cast<void*>(kTargets[i].entry); }
int kernel_count() { return kernels().size(); }
const char* kernel_name(int i) { return kernels()[i].name.c_str(); }
int64_t kernel_launches(int i) { return kernels()[i].launches; }
int kernel_parameter_bytes(int i) { return kernels()[i].parameter_bytes; }
void set_reversed(int value) { reversed = value; }
void sample(int accesses) { sampled_accesses = accesses; }
int64_t work_done() { return work; }
void set_gpu(int multiprocessors, int shared_bytes, int max_cluster, int is_hopper) {
  gpu = {multiprocessors, shared_bytes, max_cluster, is_hopper != 0};
}
void set_parameter_bytes(int bytes) { parameter_bytes = bytes; }
}
#pragma GCC visibility pop

}  // namespace emulator

void jax_ops::device::fill_zero(Stream stream, void* data, int64_t bytes) {
  if (bytes && !stream.only_loads && !emulator::sampled_accesses) std::memset(data, 0, bytes);
}

jax_ops::device::Gpu jax_ops::device::current_gpu() { return emulator::gpu; }

int jax_ops::device::max_parameter_bytes() { return emulator::parameter_bytes; }
