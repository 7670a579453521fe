// The warps that transpose spans into strips. Padding, and channels past the last, become zeros.
#pragma once

#include "ops/conv/dense/sm90_resident_16bit/tile.cuh"

namespace jax_ops::dense::sm90_resident_16bit {

// What a lane has to do with a chunk of places, in the first pair of strips of any tile.
struct alignas(4) Move {
  uint16_t from, to;  // an element of the spans, and a vector of the strips
};

// With an odd pitch, 64 places begin at each half of a word in each bank. A chunk takes a place
// from every bank, in such a way that the slots of eight adjacent lanes lie in different banks too.
JAX_OPS_DEVICE int place_of_lane(const Input& input, int i) {
  if (!input.inverse_pitch || (i | 63) >= input.places) return i;
  const int element = i % kWarp * 2 + ((i / 4 ^ i / kWarp) & 1);
  return (i & -64) | (element * input.inverse_pitch & 63);
}

// Matrices need no keys, since their boxes bring the zeros.
JAX_OPS_DEVICE void write_moves(const Input& input, Team team) {
  const bool matrices = input.reading == Reading::kMatrices;
  const Runs& runs = input.runs;
  JAX_OPS_ROLLED
  for (int i = team.lane; i < input.chunks * kWarp; i += team.size) {
    // A warp's matrices are two vectors of positions in each of two strips.
    const int index = matrices ? i / kWarp * 16 + i % 16 : place_of_lane(input, i),
              strip = matrices ? i / 16 % 2 : 0, line = matrices ? i % 8 : 0;
    const Place place(runs, index);
    // A place that is not staged reads a neighbour, which costs no further pass over the banks.
    const int from = least(place.run, runs.count - 1) * input.run_pitch +
                     (clamped(place.index, 0, runs.length - 1) - line) * input.position_pitch +
                     (strip * kOctet + line) * input.channel_pitch;
    const auto [slot, phase] = input.phases.divide(index);
    const int to = strip * input.strip_slots + phase * input.phase_slots + slot;
    shared_at<Move>(input.table_offset)[i] = {uint16_t(from),
                                              index < input.places ? uint16_t(to) : kNowhere};
    if (!matrices) shared_at<int>(input.keys_offset)[i] = place.key(runs);
  }
}

// Each of an input's warps takes an equal share of the chunks' pairs of strips.
template <typename T, Reading kReading, bool kFused, bool kPullsBack>
struct Transposer {
  static constexpr int kWords = kReading == Reading::kMatrices ? 4 : kOctet;
  using Words = uint32_t[kWords];
  static constexpr bool kIsBoxed = kReading == Reading::kMatrices || kReading == Reading::kVectors;
  // So many pairs are on their way at once.
  static constexpr int kAbreast = kIsBoxed && !kPullsBack && !(kFused && kWords > 4) ? 2 : 1;

  const Plan& plan;
  const Input& input;
  int rank;
  Activation::Kind prologue;
  float slope;
  int spans_offset = input.offset, spans_bytes = input.bytes;
  int strips_offset = input.strips_offset, strips_bytes = input.strips_bytes;
  int table_offset = input.table_offset, keys_offset = input.keys_offset;
  int step_bytes = 2 * kStepChannels * input.channel_pitch,
      strip_bytes = input.strip_slots * kVectorBytes;
  int pairs = input.pairs.divisor(), whole_pairs = input.whole_pairs;
  // Where the elements of a whole pair lie and those of the short one, and which of those exist.
  // Shuffles leave these in uniform registers.
  int whole_bytes[kStepChannels], short_bytes[kStepChannels], short_masks[kOctet];
  // The warp's share of so many chunks.
  int chunks = 0, first_chunk, first_pair, share;

  JAX_OPS_DEVICE void prepare() {
    const int lane = own_lane(), count = input.channels % kStepChannels,
              own = 2 * lane * input.channel_pitch;
    const int mask = count > 2 * lane + 1 ? -1 : count > 2 * lane ? 0xffff : 0;
    JAX_OPS_UNROLL
    for (int i = 0; i < kOctet && !kIsBoxed; ++i) short_masks[i] = device::from_lane(mask, i);
    whole_bytes[0] = short_bytes[0] = 0;
    JAX_OPS_UNROLL
    for (int i = 1; i < kStepChannels && kReading == Reading::kElements; ++i)
      whole_bytes[i] = device::from_lane(own, i),
      short_bytes[i] = device::from_lane(lane < count ? own : 0, i);
  }

  JAX_OPS_DEVICE void share_out(int wanted) {
    chunks = wanted;
    const int first = input.transposers.count.quotient(rank * chunks * pairs);
    share = input.transposers.count.quotient((rank + 1) * chunks * pairs) - first;
    first_chunk = input.pairs.quotient(first), first_pair = first - first_chunk * pairs;
  }

  // A step's elements, which lie `bytes` on, or zeros if the place is not `inside`.
  static JAX_OPS_DEVICE void read_elements(const char* from, const int (&bytes)[kStepChannels],
                                           bool inside, Words& words) {
    uint32_t elements[kStepChannels];
    JAX_OPS_UNROLL
    for (int i = 0; i < kStepChannels; ++i) device::read_shared<2>(from + bytes[i], elements + i);
    JAX_OPS_UNROLL
    for (int i = 0; i < kOctet; ++i)
      words[i] = device::pick_bytes(elements[2 * i], elements[2 * i + 1], inside ? 0x5410 : 0x7632);
  }

  // Adjacent ones, which begin `odd` elements, up to two, after a word does.
  static JAX_OPS_DEVICE void read_words(const char* from, int odd, Words& words) {
    uint32_t aligned[kOctet + 1];
    JAX_OPS_UNROLL
    for (int i = 0; i <= kOctet; ++i) device::read_shared<4>(from - 2 * odd + 4 * i, aligned + i);
    JAX_OPS_UNROLL
    for (int i = 0; i < kOctet; ++i)
      words[i] = device::pick_bytes(aligned[i], aligned[i + 1], 0x3210 + 0x2222 * odd);
  }

  // A place's channels in one pair of strips.
  JAX_OPS_DEVICE void read(const char* from, int odd, bool inside, bool is_short,
                           Words& words) const {
    if constexpr (kReading == Reading::kMatrices) {
      device::ldmatrix<true>(from, words);
    } else if constexpr (kReading == Reading::kVectors) {
      if (!inside) return;
      device::read_shared<kVectorBytes>(from, words);
      device::read_shared<kVectorBytes>(from + kVectorBytes, words + 4);
    } else {
      if (kReading == Reading::kWords && inside) read_words(from, odd, words);
      if (JAX_OPS_LIKELY(!is_short)) {
        if (kReading == Reading::kElements) read_elements(from, whole_bytes, inside, words);
        return;
      }
      if (kReading == Reading::kElements) read_elements(from, short_bytes, inside, words);
      JAX_OPS_UNROLL
      for (int i = 0; i < kOctet; ++i) words[i] &= short_masks[i];
    }
  }

  JAX_OPS_DEVICE void write(char* to, bool exists, const Words& words) const {
    if constexpr (kReading == Reading::kMatrices) {
      device::stmatrix<false>(to, words);
    } else if (exists) {
      device::write_shared<kVectorBytes>(to, words);
      device::write_shared<kVectorBytes>(to + strip_bytes, words + 4);
    }
  }

  JAX_OPS_DEVICE void work(const Record::Part& tile, int buffer, int turn) {
    if (!JAX_OPS_LIKELY(tile.chunks == chunks)) share_out(tile.chunks);
    const int skew = kIsBoxed ? 0 : skew_of(tile.origin);
    const uint16_t* spans = shared_at<uint16_t>(spans_offset + buffer * spans_bytes) + skew;
    char* strips = shared_at(strips_offset + (turn & 1) * strips_bytes);
    const Keys keys = tile.keys;
    JAX_OPS_ROLLED
    for (int left = share, chunk = first_chunk, pair = first_pair; left > 0; ++chunk, pair = 0) {
      const int entry = chunk * kWarp + own_lane(), end = least(pair + left, pairs);
      const Move task = shared_at<Move>(table_offset)[entry];
      const bool exists = task.to != kNowhere;
      const bool inside =
          kReading == Reading::kMatrices || exists & keys.has(shared_at<int>(keys_offset)[entry]);
      const char* from = reinterpret_cast<const char*>(spans + task.from) + pair * step_bytes;
      char* to = strips + task.to * kVectorBytes + 2 * pair * strip_bytes;
      left -= end - pair;
      Pack<T, 2 * kWords> packs[kAbreast] = {};
      JAX_OPS_ROLLED
      do {
        JAX_OPS_UNROLL
        for (int i = 0; i < kAbreast; ++i) {
          if (i == 0 || pair + i < end)
            read(from + i * step_bytes, (skew & 1) + (task.from & 1), inside, pair == whole_pairs,
                 packs[i].words);
        }
        if constexpr (kPullsBack) {
          Pack<T, 2 * kWords> preactivation{};
          read(from + plan.depth * spans_bytes, 0, inside, false, preactivation.words);
          pull_back(plan.pullback.activation, preactivation, packs[0]);
        } else if constexpr (kFused) {
          activate(prologue, slope, packs);
        }
        JAX_OPS_UNROLL
        for (int i = 0; i < kAbreast; ++i, from += step_bytes, to += 2 * strip_bytes, ++pair) {
          if (i == 0 || pair < end) write(to, exists, packs[i].words);
        }
      } while (pair < end);
    }
  }
};

}  // namespace jax_ops::dense::sm90_resident_16bit
