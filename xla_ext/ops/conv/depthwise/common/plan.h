// The parts of plans that several families have.
#pragma once

#include "ops/conv/depthwise/problem.h"

namespace jax_ops::depthwise {

// A block has a tile of the channels of one instance, and one of `parts` of its positions.
struct BlockPlan {
  device::Grid grid;
  int parts;
  SmallDivider channel_tiles, blocks_per_tile;

  void deal(const Convolution& conv, int64_t tiles, int64_t own_parts) {
    grid.blocks = conv.instances * tiles * own_parts, parts = own_parts;
    channel_tiles = SmallDivider(tiles), blocks_per_tile = SmallDivider(own_parts);
  }
};

// The weights sit in registers, in a fixed place for each offset from the output. The padding, the
// width and the dilation only decide which places are in use.
class Places {
 public:
  Places() = default;
  Places(int64_t first, int64_t width, int64_t dilation)
      : first_(first), last_tap_(width - 1), dilation_(dilation) {
    for (int64_t tap = 0; tap < width; ++tap) used_ |= uint64_t{1} << (first + tap * dilation);
  }

  // The others must be skipped, not weighted by zero, which would spread a NaN.
  JAX_OPS_INLINE bool in_use(int place) const { return used_ >> place & 1; }
  JAX_OPS_INLINE bool ends_before(int place) const { return used_ >> place == 0; }

  // A place that is not in use gets a neighbour's.
  JAX_OPS_INLINE int tap_at(int place) const {
    return least(dilation_.quotient(most(place - first_, 0)), last_tap_);
  }

 private:
  uint64_t used_ = 0;
  int first_ = 0, last_tap_ = 0;
  SmallDivider dilation_;
};

}  // namespace jax_ops::depthwise
