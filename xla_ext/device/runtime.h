// What host code needs from the CUDA runtime. The emulator has its own definitions.
#pragma once

#include <cstdint>

namespace jax_ops::device {

using Stream = struct StreamHandle*;

// What a block may use on every supported GPU: compute capability 8.6 has the least.
inline constexpr int kMaxSharedBytes = 99 * 1024;

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
};

void fill_zero(Stream stream, void* data, int64_t bytes);

// As 1000 * major + 10 * minor; 0 with no driver. Creates no context.
int driver_version();

}  // namespace jax_ops::device
