// Runs a CUDA grid on the host: clusters one after another, and one fiber for each thread.
#pragma once

#include <cstdint>
#include <cstring>
#include <set>
#include <vector>

#include "device/runtime.h"

namespace emulator {

// The thread that is running. One launch runs at a time.
struct Place {
  int thread, threads, block, cluster;
  void* shared;
};
extern Place place;

void run_grid(jax_ops::device::Grid grid, void (*body)(const void*), const void* kernel,
              int64_t* count);

// Ends the launch with an error.
[[noreturn]] void fault(const char* what);

// Unless this is 0, a launch runs only a few clusters, the first and the last among them, and each
// for at most so many accesses. No value is then right, but every address is.
inline int64_t sampled_accesses = 0;
inline int64_t accesses_left;
[[noreturn]] void cut_short();

// The threads that have run in this process, and their accesses and barriers.
inline int64_t work = 0;

inline void count_access() {
  ++work;
  if (--accesses_left == 0) cut_short();
}

void block_barrier();
void named_barrier(int index, int threads);
void cluster_barrier();

// Lets other threads run until `value` is no longer what it is now.
void await_change(const int& value);

// Gives registers to the block's pool, or waits until it has enough. Threads begin with 128,
// or their share of a multiprocessor's if that is less.
void hold_registers(int count);

// That of a block in the running thread's cluster.
char* shared_of(int rank);

// Publishes up to kMaxLaneBytes, waits for all 32 lanes, and returns theirs, in order.
inline constexpr int kMaxLaneBytes = 64;
const void* share_bytes(const void* mine, int bytes);

template <typename T>
const T* share_with_warp(const T& mine) {
  static_assert(sizeof(T) <= kMaxLaneBytes);
  return static_cast<const T*>(share_bytes(&mine, sizeof(T)));
}

// An asynchronous copy that has not arrived, and the commits since it began.
struct Copy {
  void* to;
  int bytes, commits = 0;
  uint32_t words[4] = {};
  const void* source = nullptr;  // of a store from shared memory
};

// Those of the running thread.
std::vector<Copy>& copies();

// How many products the running thread has started and not waited for.
int& open_wgmmas();

// Four adjacent warps must start and await Hopper's products together, so each thread's steps are
// compared with its warpgroup's when the block ends.
enum class WarpgroupStep { kMultiply = 1, kStart, kAwait };
void take_warpgroup_step(WarpgroupStep step);

// Whether threads and blocks take their turns from the last to the first. A missing barrier shows
// in one order or the other.
extern bool reversed;

inline jax_ops::device::Gpu gpu;
inline int parameter_bytes;

// Gives a kernel's count of launches, which also stands for the kernel.
int64_t* enrol(const char* mangled_name, int parameter_bytes = 0);

// The kernels that the rehearsal of the call in progress has loaded.
inline thread_local std::set<const int64_t*> loaded;

float fma_down(float a, float b, float c);
double fma_down(double a, double b, double c);

}  // namespace emulator
