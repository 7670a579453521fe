// The slim kernel's teams that turn a tile's spans into strips. Padding, and channels past the
// last, become zeros.
#pragma once

#include "ops/dense/slim_tile.cuh"

namespace jax_ops::dense {

// What a task has that is the same for every tile.
struct alignas(4) Turn {
  uint16_t from, to;  // an element of the spans, and a vector of the strips
};

// Matrices need none of this, since their boxes bring the zeros.
struct TurnKey {
  int key : 26;
  unsigned strip : 6;
};

// A turner writes the tasks that it will read.
JAX_OPS_DEVICE void write_turns(const SlimInput& input, int turner) {
  const bool matrices = input.reading == Reading::kMatrices;
  JAX_OPS_ROLLED
  for (int i = turner; i < input.tasks; i += kSlimTurners) {
    // A warp's matrices are two vectors of positions in each of two strips.
    const auto [share, index] = input.task_places.divide(matrices ? i / kWarp * 16 + i % 16 : i);
    const int strip = 2 * share * input.pairs + (matrices ? i / 16 % 2 : 0),
              line = matrices ? i % 8 : 0;
    const Place place(input.runs, index);
    const auto [slot, phase] = input.phases.divide(index);
    shared_at<Turn>(input.table_offset)[i] = {
        uint16_t(place.run * input.run_pitch + (place.index - line) * input.position_pitch +
                 (strip * kOctet + line) * input.channel_pitch),
        uint16_t(strip * input.strip_slots + phase * input.phase_slots + slot)};
    if (!matrices)
      shared_at<TurnKey>(input.keys_offset)[i] = {place.key(input.runs), unsigned(strip)};
  }
}

// The first `count` of a step's elements, which lie `pitch` apart. The others stay as they are.
JAX_OPS_DEVICE void read_elements(const uint16_t* from, int pitch, int count, Octet (&octets)[2]) {
  if (count <= 0) return;
  uint32_t elements[kSlimStep] = {};
  if (JAX_OPS_LIKELY(count >= kSlimStep)) {
    JAX_OPS_UNROLL
    for (int i = 0; i < kSlimStep; ++i) device::read_shared<2>(from + i * pitch, elements + i);
  } else {
    JAX_OPS_UNROLL
    for (int i = 0; i < kSlimStep - 1; ++i) {
      if (i < count) device::read_shared<2>(from + i * pitch, elements + i);
    }
  }
  JAX_OPS_UNROLL
  for (int i = 0; i < kOctet; ++i)
    octets[i / 4].words[i % 4] = device::pick_bytes(elements[2 * i], elements[2 * i + 1], 0x5410);
}

// Likewise for adjacent ones, which begin in the middle of a word if `odd`.
JAX_OPS_DEVICE void read_words(const uint16_t* from, int odd, int count, Octet (&octets)[2]) {
  if (count <= 0) return;
  uint32_t words[kOctet + 1];
  JAX_OPS_UNROLL
  for (int i = 0; i <= kOctet; ++i) device::read_shared<4>(from - odd + 2 * i, words + i);
  JAX_OPS_UNROLL
  for (int i = 0; i < kOctet; ++i)
    octets[i / 4].words[i % 4] = device::funnel_right(words[i], words[i + 1], 16 * odd);
  if (JAX_OPS_LIKELY(count >= kSlimStep)) return;
  JAX_OPS_UNROLL
  for (int i = 0; i < 2; ++i) octets[i] = octets[i].spliced(count - i * kOctet, {});
}

template <Reading kReading>
JAX_OPS_DEVICE void turn_spans(const SlimInput& input, const uint16_t* spans, int skew, Keys keys,
                               char* strips, int turner) {
  const int pitch = input.channel_pitch, strip_bytes = input.strip_slots * kVectorBytes;
  JAX_OPS_ROLLED
  for (int i = turner; i < input.tasks; i += kSlimTurners) {
    const Turn task = shared_at<Turn>(input.table_offset)[i];
    const uint16_t* from = spans + skew + task.from;
    char* to = strips + task.to * kVectorBytes;
    int count = 0;
    if constexpr (kReading != Reading::kMatrices) {
      const TurnKey own = shared_at<TurnKey>(input.keys_offset)[i];
      if (keys.has(own.key)) count = input.channels - own.strip * kOctet;
    }
    JAX_OPS_ROLLED
    for (int left = input.pairs; left > 0; --left) {
      Octet octets[2] = {};
      if constexpr (kReading == Reading::kMatrices) {
        device::read_matrices<true>(from, octets[0].words);
        device::write_matrices<false>(to, octets[0].words);
      } else {
        if constexpr (kReading == Reading::kElements) read_elements(from, pitch, count, octets);
        if constexpr (kReading == Reading::kWords)
          read_words(from, (skew + task.from) & 1, count, octets);
        if (kReading == Reading::kVectors && count > 0)
          octets[0] = Octet::load_shared(from), octets[1] = Octet::load_shared(from + kOctet);
        device::write_shared<kVectorBytes>(to, octets[0].words);
        device::write_shared<kVectorBytes>(to + strip_bytes, octets[1].words);
      }
      from += kSlimStep * pitch, to += 2 * strip_bytes, count -= kSlimStep;
    }
  }
}

JAX_OPS_DEVICE void turn_spans(const SlimInput& input, const SlimRecord& tile, int skew, int buffer,
                               int turn, int turner) {
  const uint16_t* spans = spans_of(input, buffer);
  const Keys keys(input.runs, tile, input.signal.length);
  char* strips = strips_of(input, turn);
  if (input.reading == Reading::kMatrices)
    return turn_spans<Reading::kMatrices>(input, spans, 0, keys, strips, turner);
  if (input.reading == Reading::kVectors)
    return turn_spans<Reading::kVectors>(input, spans, 0, keys, strips, turner);
  if (input.reading == Reading::kElements)
    return turn_spans<Reading::kElements>(input, spans, skew, keys, strips, turner);
  turn_spans<Reading::kWords>(input, spans, skew, keys, strips, turner);
}

// Tiles of whole rows have the same masks, but for the last.
JAX_OPS_DEVICE bool needs_masks(const SlimPlan& plan, const SlimRecord& tile, int turn) {
  return plan.own.row_step ? turn < 2 || tile.rows_left < plan.rows : !tile.has_windows;
}

JAX_OPS_DEVICE void write_masks(const SlimPlan& plan, const SlimRecord& tile, int turn,
                                int turner) {
  const Keys keys(plan.own, tile, plan.inputs[0].signal.length);
  JAX_OPS_ROLLED
  for (int i = turner; i < plan.windows; i += kSlimTurners) {
    masks_of(plan, turn)[(i & ~62) | (i & 6) << 3 | (i & 56) >> 2] =
        keys.has(Place(plan.own, i).key(plan.own)) ? 0xffff : 0;
  }
}

}  // namespace jax_ops::dense
