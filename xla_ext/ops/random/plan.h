#pragma once

#include "base/layout.h"
#include "base/types.h"
#include "device/runtime.h"

namespace jax_ops::random {

inline constexpr int kThreads = 256;

// A chunk is the elements that one Philox block serves. A thread takes several of one instance,
// which spreads the cost of the key schedule.
inline constexpr int kUniformChunks = 8;
constexpr int dropout_chunks(int element_bytes) { return element_bytes == 8 ? 1 : 2; }
inline constexpr int kDropoutChunkElements = 8;

// Threads take one chunk each until several would still fill this many blocks.
inline constexpr int kBusyBlocks = 64;

// Which draws each instance's elements get.
struct Draws {
  const uint32_t* key;
  const uint32_t* origin;  // the index of the first element, low word first; null for 0
  int64_t key_stride, origin_stride;
  int key_words;
  Layout layout;  // element -> index, relative to the origin
};

// Teams of 2^team_bits threads take one tile of one instance each.
struct Plan {
  device::Grid grid;
  int64_t instances, elements;
  int team_bits;
  int chunks;  // for each thread
  Divider tiles;
};

inline Plan make_plan(int64_t instances, int64_t elements, int chunk, int max_chunks) {
  const int64_t in_instance = ceil_div(elements, chunk);
  const int chunks =
      instances * in_instance >= kThreads * max_chunks * kBusyBlocks ? max_chunks : 1;
  const int team_bits = ceil_log2(least<int64_t>(ceil_div(in_instance, chunks), kThreads));
  const int64_t tiles = ceil_div(in_instance, chunks << team_bits);
  return {{ceil_div(instances * tiles << team_bits, kThreads), kThreads},
          instances,
          elements,
          team_bits,
          chunks,
          Divider(tiles)};
}

struct Bound {
  const void* data = nullptr;  // null for a constant
  double constant = 0;
  int64_t instance_stride = 0;
  bool varies = false;  // within a instance
  Layout layout;
};

struct UniformArrays {
  void* y;
  Bound low, high;
};

struct DropoutArrays {
  const void *x, *residual, *rate;  // a null rate is `constant_rate`
  int64_t x_stride, residual_stride, rate_stride;
  double constant_rate;
  void* y;
  uint8_t* mask;
};

void launch(device::Stream stream, const Plan& plan, const Draws& draws, Type type,
            const UniformArrays& arrays);

void launch(device::Stream stream, const Plan& plan, const Draws& draws, Type x_type, Type y_type,
            const DropoutArrays& arrays);

}  // namespace jax_ops::random
