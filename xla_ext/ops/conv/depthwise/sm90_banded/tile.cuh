// Moves the banded kernels' tiles between memory, in either layout, and shared memory, where each
// channel has a line. A thread stores and loads the same vectors of a line.
#pragma once

#include "device/hopper.cuh"
#include "ops/conv/depthwise/common/block.cuh"
#include "ops/conv/depthwise/sm90_banded/plan.h"

namespace jax_ops::depthwise::sm90_banded {

// With channels last a lane has a vector of them, and turning a warp's vectors puts them in this
// order.
JAX_OPS_DEVICE int channel_of_line(int line) { return line % 8 / 2 * 8 + line / 8 * 2 + line % 2; }

struct BandedTile {
  int row, position;

  JAX_OPS_DEVICE BandedTile(const TilePlan& plan, int item) {
    const auto [own_row, tile] = plan.position_tiles.divide(item);
    row = own_row, position = tile * kBandPositions;
  }
};

// The block's instance of a signal, which may be a slice of an array with more `channels`.
template <typename T>
struct BandedArray {
  T* data;
  int channels, length;
};

// A thread has kOwn vectors of a tile, and perhaps one more of the windows that reach past it.
template <typename T, bool kLast>
struct TileCopier {
  static constexpr int kOwn = 2;
  using Vector = Pack<T, 8>;

  const Convolution& conv;
  int first_channel, warp, lane;

  // Where the thread's vector `i` lies in the lines.
  JAX_OPS_DEVICE int line(int i) const {
    return kLast ? lane : 2 * warp + (i < kOwn ? i : lane / 16);
  }
  JAX_OPS_DEVICE int vector(int i) const {
    return kLast ? warp + 16 * i : i < kOwn ? lane : kWarp + lane % 16;
  }

  // Calls visit(i, its address, whether it exists) for a tile from position `first` of a row on.
  template <int kCount, typename Visit>
  JAX_OPS_DEVICE void each(BandedArray<T> array, int row, int first, int vectors,
                           Visit visit) const {
    const int channels = array.channels, length = array.length;
    const int64_t origin = kLast ? (int64_t{row} * length + first) * channels + first_channel
                                 : (int64_t{row} * channels + first_channel) * length + first;
    JAX_OPS_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int channel = kLast ? lane % 4 * 8 : channel_of_line(line(i)),
                position = 8 * vector(i) + (kLast ? lane / 4 : 0);
      visit(i,
            array.data +
                (origin + (kLast ? position * channels + channel : channel * length + position)),
            (i < kOwn || vector(i) < vectors) & (first_channel + channel < int(conv.channels)) &
                (unsigned(first + position) < unsigned(length)));
    }
  }

  template <int kCount>
  JAX_OPS_DEVICE void load(Vector (&to)[kCount], BandedArray<T> array, int row, int first,
                           int vectors = 0) const {
    each<kCount>(array, row, first, vectors, [&](int i, const T* from, bool exists) {
      to[i] = {}, to[i].load_if(exists, from);
    });
  }

  JAX_OPS_DEVICE void prefetch(BandedArray<T> array, BandedTile tile) const {
    each<kOwn>(array, tile.row, tile.position, 0, [&](int, const T* from, bool exists) {
      if (exists) device::prefetch(from);
    });
  }

  template <int kCount>
  JAX_OPS_DEVICE void stage(const Vector (&from)[kCount], char* lines, int pitch,
                            int vectors) const {
    JAX_OPS_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (i >= kOwn && vector(i) >= vectors) break;
      char* to = lines + line(i) * pitch + BandLayout::place(vector(i));
      kLast ? device::stmatrix<true>(to, from[i].words)
            : device::write_shared<kVectorBytes>(to, from[i].words);
    }
  }

  JAX_OPS_DEVICE void unstage(const char* lines, int pitch, Vector (&vectors)[kOwn]) const {
    JAX_OPS_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      const char* from = lines + line(i) * pitch + BandLayout::place(vector(i));
      kLast ? device::ldmatrix<true>(from, vectors[i].words)
            : device::read_shared<kVectorBytes>(from, vectors[i].words);
    }
  }

  JAX_OPS_DEVICE void store(const Vector (&vectors)[kOwn], BandedArray<T> array,
                            BandedTile tile) const {
    each<kOwn>(array, tile.row, tile.position, 0,
               [&](int i, T* to, bool exists) { vectors[i].store_if(exists, to); });
  }
};

}  // namespace jax_ops::depthwise::sm90_banded
