// How a signal is cut into tiles, and a tile laid out in shared memory.
#pragma once

#include "ops/conv/dense/common/sizing.h"
#include "ops/conv/dense/sm90_resident_16bit/plan.h"

namespace jax_ops::dense::sm90_resident_16bit {

// The shape of a tile of `windows`. Laid end to end, its runs put the taps `dilation` apart, behind
// a padding of `pad`.
struct Cut {
  // One run in a long row, whole rows, or runs that lie `step`, the layer's dilation, apart.
  enum Kind { kPiece, kRows, kComb } kind;
  int windows, period, runs, step, dilation, pad;

  // A signal of `length` has `scale` positions for each window, and is needed from `lead` places
  // before the first.
  Runs runs_of(int64_t length, int scale, int lead, int places) const {
    if (kind == kPiece) return {SmallDivider(places), 1, places, 0, -lead, scale, 0, 0};
    if (kind == kRows)
      return {SmallDivider(period * scale), runs, int(length), lead, 0, scale, 0, 1};
    return {SmallDivider(period), places / period, period, 0, -lead / period * step, 1, step, 0};
  }
};

// The least pitch of `elements` or more that is aligned like `stride`.
inline int64_t pitch_like(int64_t elements, int64_t stride) {
  return elements + ((stride - elements) & (kOctet - 1));
}

// Of `choices` such pitches from `shortest` on, the one that puts four lines' words farthest apart
// in the banks, where each line is two after the last.
inline int spread_pitch(int shortest, int choices) {
  const auto apart = [](int pitch) {
    int nearest = kWarp;
    for (int lines = 1; lines < 4; ++lines)
      nearest = least(nearest, least(lines * pitch % kWarp, kWarp - lines * pitch % kWarp));
    return least(nearest, 5);
  };
  int best = shortest;
  for (int pitch = shortest; pitch < shortest + choices * kOctet; pitch += kOctet) {
    if (apart(pitch) > apart(best)) best = pitch;
  }
  return best;
}

// `channels` are the block's, out of the signal's `all`. Where lanes write to a line each, there
// are several `pitches` to choose from.
inline Spans spans_of(const Signal& signal, const Runs& runs, int channels, int64_t all,
                      int pitches) {
  Spans spans{signal, 0, runs, channels};
  const bool last = signal.channels_last();
  const bool is_flat = last ? channels == all && channels % kOctet : runs.row_step;
  const int lines = is_flat ? 1 : last ? runs.length : channels;
  spans.unit = is_flat ? channels : !last;
  spans.line_stride = is_flat ? 0 : last ? signal.position_stride : signal.channel_stride;
  spans.run_stride = runs.row_step * signal.batch_stride + runs.step * signal.position_stride;

  // Tiles begin whole vectors of positions apart.
  int64_t unit = kOctet;
  for (const int64_t stride : {signal.batch_stride, int64_t{spans.line_stride},
                               channels == all ? 0 : channels * signal.channel_stride})
    unit = std::gcd(unit, stride);
  const int skew = kOctet - unit + (runs.first * signal.position_stride & (unit - 1));
  spans.vectors = ceil_div(skew + (spans.unit ? runs.length * spans.unit : channels), kOctet);
  spans.aligned = skew == 0;
  spans.lines = SmallDivider(lines);

  spans.line_pitch = pitch_like(spans.vectors * kOctet, spans.line_stride);
  if (last && (spans.line_pitch + 3) % (2 * kOctet) < kOctet) spans.line_pitch += kOctet;
  if (!last && !is_flat) spans.line_pitch = spread_pitch(spans.line_pitch, pitches);
  // Short rows with channels first go on through the banks.
  const int gap = is_flat && !last ? (runs.length - spans.line_pitch) & (2 * kWarp - 1) : 0;
  spans.run_pitch = pitch_like(lines * spans.line_pitch + gap, spans.run_stride);
  spans.position_pitch = !last ? 1 : is_flat ? channels : spans.line_pitch;
  spans.channel_pitch = last ? 1 : is_flat ? signal.length : spans.line_pitch;
  // A thread may read a step's channels past the last line.
  spans.bytes = round_up(2 * (runs.count * spans.run_pitch + kOctet + kStepChannels), kVectorBytes);
  return spans;
}

// Whether a block's `channels` of a signal can travel as boxes.
inline bool has_boxes(const Signal& signal, const Cut& cut, int channels) {
  if (signal.channels_last()) return channels % kOctet == 0;
  return signal.length % kOctet == 0 && cut.kind != Cut::kRows;
}

// Boxes with a line for each position, of which a run has room for `room`. Channels past the
// block's last lie outside the box's array, so an odd pitch costs nothing.
inline void box_positions(Spans& spans, int channels, int room) {
  const int length = spans.runs.length;
  spans.position_pitch = spans.line_pitch = odd_pitch(channels, kOctet);
  spans.boxes = ceil_div(length, device::Boxes::kMaxLines);
  // Stored boxes may not reach past the run, and the length of a long one is a multiple of 64.
  while (spans.boxes > 1 && length % kTileRows == 0 && length / kOctet % spans.boxes) ++spans.boxes;
  spans.box_lines = spans.boxes == 1 ? length : round_up(ceil_div(length, spans.boxes), kOctet);
  spans.box_positions = spans.box_lines, spans.box_pitch = spans.box_lines * spans.line_pitch;
  spans.run_pitch =
      round_up(most(spans.boxes * spans.box_lines, room) * spans.line_pitch, kBoxAlignment / 2);
  spans.bytes = 2 * spans.runs.count * spans.run_pitch;
}

// Boxes with a line of `positions` for each channel.
inline void box_channels(Spans& spans, int channels, int positions) {
  spans.channel_pitch = spans.line_pitch = spans.box_positions = positions;
  spans.boxes = ceil_div(spans.runs.length, positions);
  spans.box_lines = channels, spans.box_pitch = channels * positions;
  spans.run_pitch = spans.boxes * spans.box_pitch;
  spans.bytes = 2 * spans.runs.count * spans.run_pitch;
}

inline void plan_transpose(Input& input) {
  const int chunk = input.reading == Reading::kMatrices ? kStepChannels : kWarp;
  input.chunks = ceil_div(input.places, chunk);
  input.row_tile_chunks = input.phases.divisor() * kTileRows / chunk;
  input.pairs = SmallDivider(input.strips / 2), input.whole_pairs = input.channels / kStepChannels;
  const Runs& runs = input.runs;
  input.live_chunks = ceil_div(least(input.places, runs.count * runs.period.divisor()), chunk);
}

// About how many instructions a tile takes from a crew.
inline double transposing_work(const Input& input, bool activates) {
  const int each = input.reading == Reading::kMatrices ? 14 : input.boxes ? 24 : 55;
  const int activating = !activates ? 0 : input.reading == Reading::kMatrices ? 40 : 80;
  return (each + activating) * input.live_chunks * input.pairs.divisor();
}

inline double copying_work(const Spans& spans) {
  return spans.boxes ? 15 * spans.runs.count * spans.boxes : 8 * line_count(spans);
}

// Has at least `places`, from `lead` before the tile's first window on.
inline Input input_of(const Signal& signal, const Cut& cut, int scale, int lead, int places,
                      int channels, int64_t all) {
  const bool last = signal.channels_last(), boxed = has_boxes(signal, cut, channels);
  const bool matrices = boxed && !last;
  const int early = matrices ? -lead & (kOctet - 1) : 0;
  if (matrices) places = round_up(early + places, kStepChannels);
  Input input{
      spans_of(signal, cut.runs_of(signal.length, scale, lead + early, places), channels, all, 1)};
  input.lead = lead + early, input.places = places;
  input.strips = round_up(channels, kStepChannels) / kOctet;
  input.reading = matrices                   ? Reading::kMatrices
                  : boxed                    ? Reading::kVectors
                  : input.channel_pitch == 1 ? Reading::kWords
                                             : Reading::kElements;
  // An odd number is its own inverse modulo 8, and Newton's step doubles the bits.
  if (const int pitch = input.position_pitch % 64;
      cut.kind == Cut::kPiece && scale == 1 && input.reading == Reading::kWords && pitch % 2)
    input.inverse_pitch = pitch * (2 - pitch * pitch) & 63;
  // An odd pitch spreads the lines over the banks, but is too much to add to short ones.
  const int length = input.runs.length;
  if (matrices)
    box_channels(input, input.strips * kOctet,
                 length <= kStepChannels ? length : odd_pitch(length, kOctet));
  if (boxed && last) box_positions(input, input.strips * kOctet, 0);
  // Adjacent places of different phases begin in different banks.
  input.phase_slots = ceil_div(places, scale);
  if (scale > 1) input.phase_slots = pitch_like(input.phase_slots, ceil_div(kOctet, scale));
  input.phases = SmallDivider(scale), input.strip_slots = scale * input.phase_slots;
  input.strips_bytes = input.strips * input.strip_slots * kVectorBytes;
  plan_transpose(input);
  return input;
}

// The slot of the place that lies `offset` from the tile's first window.
inline int slot_of(const Input& input, int offset) {
  const auto [slot, phase] = input.phases.divide(input.lead + offset);
  return phase * input.phase_slots + slot;
}

}  // namespace jax_ops::dense::sm90_resident_16bit
