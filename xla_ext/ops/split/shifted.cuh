#pragma once

#include "ops/split/table.cuh"

namespace jax_ops::split {

// For wide parts whose rows begin anywhere in a vector. A warp takes one row of a tile. It writes
// aligned vectors, each of which it cuts from two aligned ones that it has read.
template <int kCapacity>
struct Shifted {
  static constexpr int kThreads = split::kThreads, kMinBlocks = 4, V = kVectorBytes;
  using Vector = Pack<uint8_t, V>;
  using Byte = Pack<uint8_t, 1>;

  Plan plan;
  Direction direction;
  Table<kCapacity> table;

  // The vector that begins `shift` bytes into the pair.
  static JAX_OPS_DEVICE Vector cut(const Vector& low, const Vector& high, int shift) {
    uint32_t words[8];
    JAX_OPS_UNROLL
    for (int i = 0; i < 4; ++i) words[i] = low.words[i], words[4 + i] = high.words[i];
    JAX_OPS_UNROLL
    for (int i = 0; i < 6; ++i) words[i] = shift & 8 ? words[i + 2] : words[i];
    JAX_OPS_UNROLL
    for (int i = 0; i < 5; ++i) words[i] = shift & 4 ? words[i + 1] : words[i];
    Vector vector;
    JAX_OPS_UNROLL
    for (int i = 0; i < 4; ++i)
      vector.words[i] = device::funnel_right(words[i], words[i + 1], shift % 4 * 8);
    return vector;
  }

  // A null `from` reads as zeros. What no pair covers, at either end, goes byte by byte.
  static JAX_OPS_DEVICE void copy(const uint8_t* from, uint8_t* to, int bytes) {
    const int lane = device::thread_index() % kWarp;
    const int head = least<int>(-reinterpret_cast<uintptr_t>(to) % V, bytes);
    const int shift = (reinterpret_cast<uintptr_t>(from) + head) % V;
    const int body = most(bytes - head - (-shift & (V - 1)), 0) & -V, last = head + body + lane;
    const uint8_t* source = device::advanced(from, head - shift + lane * V);
    Vector low[kShiftedVectors] = {}, high[kShiftedVectors] = {};
    JAX_OPS_UNROLL
    for (int i = 0; i < kShiftedVectors; ++i) {
      const bool wanted = from && (i * kWarp + lane) * V < body;
      low[i].load_if(wanted, source + i * kWarp * V);
      high[i].load_if(wanted && shift, source + i * kWarp * V + V);
    }
    Byte first_byte{}, last_byte{};
    first_byte.load_if(from && lane < head, device::advanced(from, lane));
    last_byte.load_if(from && last < bytes, device::advanced(from, last));
    JAX_OPS_UNROLL
    for (int i = 0; i < kShiftedVectors; ++i) {
      const int at = (i * kWarp + lane) * V;
      cut(low[i], high[i], shift).store_if(at < body, to + head + at);
    }
    first_byte.store_if(lane < head, to + lane);
    last_byte.store_if(last < bytes, to + last);
  }

  JAX_OPS_DEVICE void operator()() const {
    const auto [row, across] = plan.pieces.divide(
        int64_t{device::block_index()} * (kThreads / kWarp) + device::thread_index() / kWarp);
    if (row >= plan.rows) return;
    int64_t left = across * plan.tile_columns;
    const int64_t right = least(left + plan.tile_columns, plan.width);
    JAX_OPS_ROLLED
    for (int index = table.part_at(plan, left); left < right; ++index) {
      const auto part = table.entry(plan, index);
      const int64_t end = least(part.start + part.width, right);
      const auto at = [&](char* data, int64_t word) {
        return data ? reinterpret_cast<uint8_t*>(data) + word * plan.word_bytes : nullptr;
      };
      uint8_t *whole = at(plan.whole, row * plan.pitch + left),
              *piece = at(part.data, row * part.width + left - part.start);
      const bool joins = direction == Direction::kJoin;
      copy(joins ? piece : whole, joins ? whole : piece, int(end - left) * plan.word_bytes);
      left = end;
    }
  }
};

}  // namespace jax_ops::split
