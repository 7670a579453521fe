// Loads packs from an array that is broadcast to a larger shape.
#pragma once

#include "base/layout.h"
#include "device/pack.cuh"

namespace jax_ops {

// Where an index lies in an array that is broadcast.
struct Located {
  Layout::Place at;
  int64_t offset;

  JAX_OPS_DEVICE Located(const Layout& layout, int64_t index)
      : at(layout.place(index)), offset(layout.offset(at)) {}
};

// `count` elements of `data` as broadcast by `layout`, with 1 <= count <= N.
// kEveryPack is for a caller that gathers anew for each pack, and so repays more code for short
// rows.
template <int N, bool kEveryPack = false, typename T>
JAX_OPS_DEVICE Pack<T, N> load_broadcast(const T* data, const Layout& layout, Located first,
                                         int count) {
  using P = Pack<T, N>;
  auto [at, offset] = first;
  const auto repeated = [&](int64_t from) {
    return P::repeat(Pack<T, 1>::load(data + from).bits(0));
  };
  if (JAX_OPS_LIKELY(N == 1 || at.column + N <= layout.size(0))) {
    if (N == 1 || layout.stride(0) == 0) return repeated(offset);
    if (JAX_OPS_LIKELY(P::aligned(data + offset))) return P::load(data + offset);
    return P::load_each(data + offset, 0, N);
  }
  if (layout.size(0) >= N) {
    // The pack holds the end of one run and the start of the next.
    const int left = static_cast<int>(layout.size(0) - at.column);
    const int64_t next = left < count ? layout.row_offset(at.row + 1) : offset;
    if (layout.stride(0) == 0) return repeated(offset).spliced(left, repeated(next));
    return P::load_each(data + offset, 0, left)
        .spliced(left, P::load_each(data + (next - left), left, count));
  }
  P pack{};
  if (kEveryPack && layout.rank() == 2) {
    // With no division between them, the loads are in flight together.
    const int size = layout.size(0), step = layout.stride(0),
              jump = layout.stride(1) - (size - 1) * step;
    int column = at.column, from = 0;
    JAX_OPS_UNROLL_BY_4
    for (int i = 0; i < N; ++i) {
      Pack<T, 1> one{};
      one.load_if(i < count, data + offset + from);
      pack.push(one.bits(0));
      from += ++column == size ? jump : step;
      if (column == size) column = 0;
    }
    return pack;
  }
  JAX_OPS_ROLLED
  for (int i = 0; i < N; ++i) {
    pack.push(i < count ? Pack<T, 1>::load(data + offset).bits(0) : 0);
    offset = layout.advance(at, offset);
  }
  return pack;
}

}  // namespace jax_ops
