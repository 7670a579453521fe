// An array [count, copies, width] that broadcasts or sums along its middle axis. Where a row of
// `width` is no whole number of vectors, blocks pass a few slabs each through shared memory.
#pragma once

#include <numeric>
#include <optional>

#include "base/layout.h"

namespace jax_ops {

// The bytes that stage `count` elements which may begin anywhere in a vector.
constexpr int64_t span_room(int64_t count, int element_bytes) {
  return round_up(count * element_bytes, kVectorBytes) + kVectorBytes;
}

struct Slabs {
  static constexpr int kThreads = 256;

  int64_t count;
  int copies, size;  // of one slab
  int per_block, shared_bytes;
  SmallDivider width;

  int64_t blocks() const { return ceil_div(count, per_block); }

  JAX_OPS_INLINE int in_block(int block) const {
    return least<int64_t>(count - int64_t{block} * per_block, per_block);
  }

  // Where a block's slabs hold the first copy of element `index` of their rows.
  JAX_OPS_INLINE int first_copy(int index) const {
    const auto [slab, column] = width.divide(index);
    return slab * size + column;
  }
};

// `axes` is the layout of the rows as broadcast to the slabs.
inline std::optional<Slabs> find_slabs(const Layout& axes, int element_bytes, int multiprocessors) {
  constexpr int64_t kTileBytes = 16384, kMostCopies = 64, kBankBytes = 128, kMostConflicts = 4;
  const int middle = axes.stride(0) != 0;
  if (axes.rank() != middle + 2) return {};
  const int64_t width = middle ? axes.size(0) : 1, copies = axes.size(middle);
  const int64_t row_bytes = width * element_bytes, bytes = copies * row_bytes;
  if (axes.size(0) * element_bytes % kVectorBytes == 0) return {};
  if (copies > kMostCopies || bytes > kTileBytes) return {};
  // Adjacent threads take adjacent slabs, which must not all begin in the same few banks.
  if (std::gcd(bytes, kBankBytes) > kMostConflicts * most<int64_t>(row_bytes, 4)) return {};
  const int64_t count = axes.size(middle + 1);
  // A small array is spread out until a thread has one element of a row.
  const int64_t spread = most(count / (4 * multiprocessors), Slabs::kThreads / width);
  const int per_block = clamped(spread, 1, kTileBytes / bytes), size = copies * width;
  return Slabs{count,
               int(copies),
               size,
               per_block,
               int(span_room(per_block * size, element_bytes)),
               SmallDivider(width)};
}

}  // namespace jax_ops
