// The slim kernel's warps that make strips of long lines at any alignment, with channels first.
#pragma once

#include "ops/dense/slim_tile.cuh"

namespace jax_ops::dense {

// Lines that are eight apart begin at the same element of a vector. So a transposed matrix of four
// such pairs has one position of a pair in each word, and a lane stores that in the position's
// slot. The warps take two vectors of every line in turn. Four matrices are those of a pair of
// strips.
struct SlimSkewedTurner {
  using Words = uint32_t[4];

  const SlimInput& input;
  int rank;
  int spans_offset = held(input.offset), spans_bytes = held(input.bytes);
  int strips_offset = held(input.strips_offset), strips_bytes = held(input.strips_bytes);
  int strip_bytes = held(input.strip_slots * kVectorBytes), places = held(input.places);
  int channels = held(input.channels);
  int pair_bytes = held(line_bytes(kSlimStep)), warps = held(input.turners.count.divisor());
  // Where the lane's row of the first matrices lies, and that of the last line.
  int first_row, last_row;
  // For its word of either strip: how far the lines begin past the first, and which of them the
  // short pair has.
  int offsets[2];
  uint32_t short_masks[2];

  JAX_OPS_DEVICE int line_bytes(int line) const { return 2 * line_offset(input, line); }

  JAX_OPS_DEVICE void prepare() {
    const int lane = own_lane(), vector = lane / 16 * kVectorBytes;
    first_row = device::keep(line_bytes(interleaved(lane % 16)) + vector);
    last_row = device::keep(line_bytes(channels - 1) + vector);
    JAX_OPS_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int line = 4 * i + lane % 4, left = channels % kSlimStep - line;
      offsets[i] = device::keep(line * (input.line_stride & (kOctet - 1)));
      short_masks[i] = device::keep(left > kOctet ? -1 : left > 0 ? 0xffff : 0);
    }
  }

  JAX_OPS_DEVICE void clear(int strip, int first, int end) const {
    JAX_OPS_ROLLED
    for (int left = input.strips; left > 0; --left, strip += strip_bytes) {
      JAX_OPS_ROLLED
      for (int place = first + rank * kWarp + own_lane(); place < end; place += warps * kWarp)
        Pack<float, 4>{}.store_shared(shared_at<float>(strip + place * kVectorBytes));
    }
  }

  // `to` is the lane's word in each strip of the first pair, and `has` says which words to store.
  JAX_OPS_DEVICE void turn_vectors(int from, int (&to)[2], const bool (&has)[4]) const {
    const int last = device::keep(from + last_row);
    from += first_row;
    const auto read = [&](Words& words) {
      device::read_matrices<true>(shared_at(least(from, last)), words);
      from = device::keep(from + pair_bytes);
    };
    const auto write = [&](Words& words, bool is_short) {
      JAX_OPS_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (is_short) words[i] &= short_masks[i % 2];
        if (has[i])
          device::write_shared<4>(shared_at(to[i % 2]) + i / 2 * kOctet * kVectorBytes, words + i);
      }
      for (int& word : to) word = device::keep(word + 2 * strip_bytes);
    };
    Words one, other;
    int left = channels;
    JAX_OPS_ROLLED
    for (; left > kSlimStep; left -= 2 * kSlimStep)
      read(one), read(other), write(one, false), write(other, left < 2 * kSlimStep);
    if (left > 0) read(one), write(one, left < kSlimStep);
  }

  JAX_OPS_DEVICE void work(const SlimRecord::Input& tile, int buffer, int turn) const {
    const int spans = spans_offset + buffer * spans_bytes,
              strips = strips_offset + (turn & 1) * strips_bytes;
    const int needed = least(places, tile.chunks * kWarp), lane = own_lane();
    const int first = clamped(-tile.keys.shift, 0, needed),
              end = clamped(tile.keys.count - tile.keys.shift, first, needed);
    if (!JAX_OPS_LIKELY(end - first == needed)) clear(strips, 0, first), clear(strips, end, needed);
    // For the lane's words of the first vectors: their places from `first` on, and where they go.
    int indices[2], origins[2];
    JAX_OPS_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int place = lane / 4 - skew_of(tile.origin + offsets[i]);
      indices[i] = device::keep(place - first);
      origins[i] = device::keep(strips + i * strip_bytes + place * kVectorBytes + lane % 4 * 4);
    }
    JAX_OPS_ROLLED
    for (int at = rank * 2 * kOctet; at < end + kOctet - 1; at += warps * 2 * kOctet) {
      int to[] = {origins[0] + at * kVectorBytes, origins[1] + at * kVectorBytes};
      bool has[4];
      JAX_OPS_UNROLL
      for (int i = 0; i < 4; ++i)
        has[i] = unsigned(indices[i % 2] + at + i / 2 * kOctet) < unsigned(end - first);
      turn_vectors(spans + 2 * at, to, has);
    }
  }
};

}  // namespace jax_ops::dense
