// Built without sanitizers or control-flow protection, since it jumps between stacks.
#include "scheduler.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <utility>

namespace emulator {

Place place;
bool reversed = false;

namespace {

// Each block of a cluster has its own kBlockThreads fibers.
constexpr int kBlockThreads = 1024, kMaxThreads = jax_ops::device::kMaxCluster * kBlockThreads;
constexpr int kLanes = 32, kWarpgroupThreads = 4 * kLanes, kStackBytes = 256 * 1024;
constexpr int64_t kSampledClusters = 3;

enum class State { kReady, kWatching, kAtWarpBarrier, kAtBlockBarrier, kAtClusterBarrier, kDone };

struct Fiber {
  void* registers[5];
  State state;
  bool exists;
  int shares;  // picks the warp's buffer: a lane may be one exchange ahead of the others
  const int* watched;
  int seen, held_registers, products;
  uint64_t warpgroup_steps;  // a hash of them
};

struct NamedBarrier {
  int threads, arrived, rounds;
};

Fiber fibers[kMaxThreads];
std::array<NamedBarrier, 15> named_barriers[jax_ops::device::kMaxCluster];
std::vector<Copy> copies_in_flight[kMaxThreads];
void* scheduler[5];
alignas(16) char warp_buffers[kMaxThreads / kLanes][2][kLanes * kMaxLaneBytes];
void (*current_body)(const void*);
const void* current_kernel;
const char* failure;
const char* const kCutShort = "no failure";
int running;  // the fiber
int spare_registers[jax_ops::device::kMaxCluster];
std::unique_ptr<char[]> shared[jax_ops::device::kMaxCluster];

// swapcontext makes a system call, so it only starts a fiber; later switches are plain jumps.
[[gnu::noinline]] void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noinline]] void switch_to(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void pause(State state) {
  Fiber& fiber = fibers[running];
  fiber.state = state;
  switch_to(fiber.registers, scheduler);
}

void fiber_main() {
  for (;;) {
    current_body(current_kernel);
    pause(State::kDone);
  }
}

[[gnu::noinline]] void start(int thread) {
  static char* const stacks =
      static_cast<char*>(mmap(nullptr, size_t{kMaxThreads} * kStackBytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  static ucontext_t context;
  getcontext(&context);
  // Staggered tops keep the stacks from sharing cache sets.
  context.uc_stack = {stacks + size_t{kStackBytes} * thread, 0,
                      size_t(kStackBytes - thread % 64 * 1088)};
  makecontext(&context, fiber_main, 0);
  fibers[thread].exists = true;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

int64_t in_turn(int64_t i, int64_t count) { return reversed ? count - 1 - i : i; }

// Lets `count` fibers go on if all of them are at `barrier`.
bool release(int first, int count, State barrier) {
  const auto is_there = [&](const Fiber& fiber) { return fiber.state == barrier; };
  if (!std::all_of(fibers + first, fibers + first + count, is_there)) return false;
  for (int i = 0; i < count; ++i) fibers[first + i].state = State::kReady;
  return true;
}

// Runs one warp as far as it can go alone, so that it is as far ahead of the others as is legal.
// Returns whether any lane ran.
bool run_warp(int first, int lanes) {
  for (bool ran = false;;) {
    bool runs = false;
    for (int i = 0; i < lanes && !failure; ++i) {
      Fiber& fiber = fibers[running = first + in_turn(i, lanes)];
      if (fiber.state == State::kWatching && *fiber.watched != fiber.seen)
        fiber.state = State::kReady;
      if (fiber.state != State::kReady) continue;
      place.thread = running % kBlockThreads, ran = runs = true;
      fiber.exists ? switch_to(scheduler, fiber.registers) : start(running);
    }
    if (!runs || failure) return ran;
    if (lanes == kLanes) release(first, lanes, State::kAtWarpBarrier);
  }
}

void run_block(int first) {
  const int threads = place.threads, warps = (threads + kLanes - 1) / kLanes;
  for (bool runs = true; runs && !failure;) {
    runs = false;
    for (int i = 0; i < warps; ++i) {
      const int thread = in_turn(i, warps) * kLanes;
      runs |= run_warp(first + thread, std::min(kLanes, threads - thread));
    }
    release(first, threads, State::kAtBlockBarrier);
  }
}

int count_in(State state) {
  int count = 0;
  for (int rank = 0; rank < place.cluster; ++rank) {
    for (int i = 0; i < place.threads; ++i)
      count += fibers[rank * kBlockThreads + i].state == state;
  }
  return count;
}

bool warpgroups_kept_in_step() {
  for (int rank = 0; rank < place.cluster; ++rank) {
    const Fiber* block = fibers + rank * kBlockThreads;
    for (int i = 0; i < place.threads; ++i) {
      if (block[i].warpgroup_steps != block[i & -kWarpgroupThreads].warpgroup_steps) return false;
    }
  }
  return true;
}

void run_cluster(int first_block) {
  const int all = place.cluster * place.threads;
  work += all;
  for (int rank = 0; rank < place.cluster; ++rank) {
    spare_registers[rank] = 0, named_barriers[rank] = {};
    for (int i = rank * kBlockThreads; i < rank * kBlockThreads + place.threads; ++i) {
      fibers[i].state = State::kReady, fibers[i].shares = 0,
      fibers[i].held_registers = std::min(65536 / place.threads & -8, 128);
      fibers[i].products = 0, fibers[i].warpgroup_steps = 0;
      copies_in_flight[i].clear();
    }
  }
  for (;;) {
    for (int i = 0; i < place.cluster; ++i) {
      const int rank = in_turn(i, place.cluster);
      place.block = first_block + rank, place.shared = shared[rank].get();
      run_block(rank * kBlockThreads);
    }
    if (failure) return;
    if (count_in(State::kDone) == all) {
      if (!warpgroups_kept_in_step())
        failure = "only some warps of a warpgroup started or awaited a product";
      return;
    }
    if (count_in(State::kAtClusterBarrier) != all) break;
    for (int rank = 0; rank < place.cluster; ++rank)
      release(rank * kBlockThreads, place.threads, State::kAtClusterBarrier);
  }
  failure = count_in(State::kWatching)        ? "a wait that would never end"
            : count_in(State::kAtWarpBarrier) ? "not all lanes of a warp reached an exchange"
                                              : "not all threads of a block reached a barrier";
}

}  // namespace

void fault(const char* what) {
  failure = what;
  jump(scheduler);
  __builtin_unreachable();
}

void cut_short() { fault(kCutShort); }

std::vector<Copy>& copies() { return copies_in_flight[running]; }

int& open_wgmmas() { return fibers[running].products; }

void take_warpgroup_step(WarpgroupStep step) {
  fibers[running].warpgroup_steps = fibers[running].warpgroup_steps * 1000003 + int(step);
}

void block_barrier() { count_access(), pause(State::kAtBlockBarrier); }
void cluster_barrier() { pause(State::kAtClusterBarrier); }

void named_barrier(int index, int threads) {
  count_access();
  NamedBarrier& barrier = named_barriers[running / kBlockThreads].at(index);
  if (barrier.arrived++ == 0) barrier.threads = threads;
  if (barrier.threads != threads) fault("a barrier for another number of threads");
  if (barrier.arrived < threads) return await_change(barrier.rounds);
  barrier.arrived = 0, ++barrier.rounds;
}

void await_change(const int& value) {
  fibers[running].watched = &value, fibers[running].seen = value;
  pause(State::kWatching);
}

void hold_registers(int count) {
  int& spare = spare_registers[running / kBlockThreads];
  const int wanted = count - std::exchange(fibers[running].held_registers, count);
  while (spare < wanted) await_change(spare);
  spare -= wanted;
}

char* shared_of(int rank) {
  if (rank < 0 || rank >= place.cluster) fault("an access to a block outside the cluster");
  const Fiber* first = fibers + rank * kBlockThreads;
  if (std::all_of(first, first + place.threads,
                  [](const Fiber& fiber) { return fiber.state == State::kDone; }))
    fault("an access to a block that has ended");
  return shared[rank].get();
}

const void* share_bytes(const void* mine, int bytes) {
  char* buffer = warp_buffers[running / kLanes][fibers[running].shares++ % 2];
  std::memcpy(buffer + place.thread % kLanes * bytes, mine, bytes);
  pause(State::kAtWarpBarrier);
  return buffer;
}

void run_grid(jax_ops::device::Grid grid, void (*body)(const void*), const void* kernel,
              int64_t* count) {
  static std::mutex one_launch;  // host devices run side by side
  const std::lock_guard lock(one_launch);
  ++*count;
  current_body = body, current_kernel = kernel, failure = nullptr;
  place = {0, grid.threads, 0, grid.cluster};
  for (int i = 0; i < grid.cluster; ++i) shared[i] = std::make_unique<char[]>(grid.shared_bytes);
  const int64_t clusters = grid.blocks / grid.cluster;
  const int64_t runs = sampled_accesses ? std::min(clusters, kSampledClusters) : clusters;
  for (int64_t i = 0; i < runs; ++i) {
    // NaN in every floating-point type.
    for (int rank = 0; rank < grid.cluster; ++rank)
      std::memset(shared[rank].get(), 0xff, grid.shared_bytes);
    accesses_left = sampled_accesses;
    run_cluster(in_turn(i, runs) * (clusters - 1) / std::max<int64_t>(runs - 1, 1) * grid.cluster);
    if (!failure) continue;
    for (Fiber& fiber : fibers) fiber.exists = false;  // they stopped halfway
    if (failure != kCutShort) throw std::runtime_error(failure);
    failure = nullptr;
  }
}

}  // namespace emulator
