// A square of the wide side, as a warp of the gather kernel holds it.
#pragma once

#include "ops/conv/dense/few_channels/warp.cuh"

namespace jax_ops::dense::few_channels {

JAX_OPS_DEVICE float sum_lines(const float* from, int pitch, int lines) {
  float total = 0;
  JAX_OPS_ROLLED
  for (; lines >= 4; lines -= 4, from += 4 * pitch)
    total += (from[0] + from[pitch]) + (from[2 * pitch] + from[3 * pitch]);
  JAX_OPS_UNROLL
  for (int line = 0; line < 3; ++line) total += line < lines ? from[line * pitch] : 0;
  return total;
}

// As a factor of a product, lane (g, q) has rows 4 * g + i of a square, and in each of those the
// eight indices 4 * q + summed(j) of the sum.
using Rows = uint32_t[4][8];

JAX_OPS_DEVICE int summed(int j) { return j / 4 * 16 + j % 4; }

// Those elements as they were loaded, if the sum runs along the square's lines or else across them.
template <typename T, bool kLast, bool kAlongLines>
struct LoadedSquare {
  using Warp = SquareWarp<T, kLast>;
  using Square = typename Warp::Square;

  Pack<T, 4> packs[8];

  // Where the lane's first pack lies, and where its i-th lies from there.
  static JAX_OPS_DEVICE int line_of(const Warp& warp) {
    return 4 * (kAlongLines ? warp.g : warp.q);
  }
  static JAX_OPS_DEVICE int element_of(const Warp& warp) {
    return 4 * (kAlongLines ? warp.q : warp.g);
  }
  static JAX_OPS_DEVICE int line_of(int i) { return kAlongLines ? i / 2 : summed(i); }
  static JAX_OPS_DEVICE int element_of(int i) { return kAlongLines ? i % 2 * 16 : 0; }

  // `from` is the lane's first pack. What lies outside the row becomes zeros.
  JAX_OPS_DEVICE void load(const Warp& warp, Square at, const T* from) {
    const auto run = [&](auto has) {
      JAX_OPS_UNROLL
      for (int i = 0; i < 8; ++i) {
        if (const int lines = i ? line_of(i) - line_of(i - 1) : 0)
          from = device::advanced(from, lines * warp.line_stride() * int{sizeof(T)});
        packs[i] = {};
        packs[i].load_if(has(i), from + element_of(i));
      }
    };
    if (JAX_OPS_LIKELY(warp.has_all(at))) return run([](int) { return std::true_type{}; });
    const int line = device::keep(line_of(warp)), element = device::keep(element_of(warp));
    run([&](int i) { return warp.has(at, line + line_of(i), element + element_of(i)); });
  }

  JAX_OPS_DEVICE float value(int i, int j) const {
    return kAlongLines ? packs[2 * i + j / 4][j % 4] : packs[j][i];
  }

  JAX_OPS_DEVICE void round(Rows& rows) const {
    JAX_OPS_UNROLL
    for (int i = 0; i < 32; ++i) rows[i / 8][i % 8] = as_factor<T>(value(i / 8, i % 8));
  }
};

// A warp transposes its square through shared memory, in vectors of two by two. Their order is that
// of the registers of a product's first factor on the way in, and of its second on the way out.
class Turntable {
 public:
  JAX_OPS_DEVICE Turntable(int warp, int g, int q)
      : to_(device::shared<Vector>() + warp * kVectors + place(g, q)),
        from_(device::shared<Vector>() + warp * kVectors + place(q, g)) {}

  JAX_OPS_DEVICE void give(const Rows& rows) const {
    JAX_OPS_UNROLL
    for (int n = 0; n < 8; ++n) {
      const int i = n / 4 * 2, j = n % 4 * 2;
      const uint32_t words[] = {rows[i][j], rows[i + 1][j], rows[i][j + 1], rows[i + 1][j + 1]};
      device::write_shared<kVectorBytes>(to_ + place(0, j / 4 * 4) + plane(i, j), words);
    }
  }

  JAX_OPS_DEVICE void take(Rows& rows) const {
    device::sync_warp();
    JAX_OPS_UNROLL
    for (int n = 0; n < 8; ++n) {
      const int i = n % 2 * 2, j = n / 2 * 2;
      uint32_t words[4];
      device::read_shared<kVectorBytes>(from_ + place(j / 4 * 4, 0) + plane(j, i), words);
      JAX_OPS_UNROLL
      for (int k = 0; k < 4; ++k) rows[i + k / 2][j + k % 2] = words[k];
    }
  }

 private:
  using Vector = Pack<float, 4>;
  static constexpr int kVectors = kSquare * kSquare / 4;

  // Of the block of four by four in row u and column v of such blocks. Those of a quarter warp lie
  // in different banks either way round.
  static JAX_OPS_DEVICE int place(int u, int v) {
    return (u & 1) | (v & 1) << 1 | ((u ^ v) & 2) << 1 | (u & 6) << 2 | (v & 4) << 3;
  }

  static JAX_OPS_DEVICE int plane(int row, int column) {
    return (row & 2) << 5 | (column & 2) << 6;
  }

  Vector *to_, *from_;
};

}  // namespace jax_ops::dense::few_channels
