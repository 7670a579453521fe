// What host code needs from the CUDA runtime. The emulator has its own definitions.
#pragma once

#include <compare>
#include <cstdint>

#include "base/portable.h"

namespace jax_ops::device {

struct Stream {
  struct StreamHandle* handle = nullptr;
  // A rehearsal: each launch loads its kernel, and nothing runs or touches a buffer.
  bool only_loads = false;
};

// The shared memory that a block may use on every supported GPU: 8.6, 8.9 and 12.x have no more.
inline constexpr int kLeastSharedBytes = 99 * 1024;

// Room for a kernel's parameters under a driver of CUDA 12.0, and under any newer one.
inline constexpr int kLeastParameterBytes = 4096, kMostParameterBytes = 32764;

// What plans depend on. It is the same on all cards of a model, and so is the order of each sum.
struct Gpu {
  int multiprocessors;
  int shared_bytes;  // the most that a block may use
  int max_cluster;   // up to kMaxCluster
  // Whether it runs the code that was built for sm_90a. All others, newer too, run compute_80's.
  bool is_hopper;

  auto operator<=>(const Gpu&) const = default;
};

// XLA makes the stream's device the current one before it calls a handler.
Gpu current_gpu();

// Leaves the current device as it was.
Gpu gpu_of(int device);

int max_parameter_bytes();

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;  // adjacent blocks that run together, up to kMaxCluster; only Hopper has more
};

inline constexpr int kMaxCluster = 8;

// Whether this is the code for sm_90a. The emulator has one build, which stands for that.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || !defined(__CUDACC__)
inline constexpr bool kBuildsHopper = true;
#else
inline constexpr bool kBuildsHopper = false;
#endif

// A kernel that cannot do without Hopper's instructions declares kNeedsHopper.
template <typename Kernel>
concept NeedsHopper = Kernel::kNeedsHopper;

// An array of volumes, planes and lines, and the size of the boxes that are copied from its planes.
struct Boxes {
  static constexpr int kMaxLines = 256, kMaxLineBytes = 2048;

  void* data;
  uint64_t extents[4];  // the first in bytes
  uint64_t strides[3];  // in bytes
  int line_bytes, lines;
  bool swizzled;  // a box is a panel
  bool rounded;   // from float32 to TF32; such a box's place in a line counts half vectors
};

// Tensor cores read a matrix as panels, each of which has this many bytes of every line. Within a
// panel, the vectors of a line are shuffled so that eight lines begin in different banks.
inline constexpr int kPanelLineBytes = 128;

JAX_OPS_INLINE constexpr uint32_t panel_offset(uint32_t lines, uint32_t line, uint32_t byte) {
  return (byte / kPanelLineBytes * lines + line) * kPanelLineBytes +
         (byte % kPanelLineBytes ^ line % 8 * 16);
}

void fill_zero(Stream stream, void* data, int64_t bytes);

// Waits for all that the current device has been given. No handler may.
void synchronize();

// As 1000 * major + 10 * minor; 0 with no driver. Neither creates a context.
int driver_version();
int toolkit_version();

}  // namespace jax_ops::device
