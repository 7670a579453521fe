// Copies a signal of any order and alignment into the strips of a stage.
#pragma once

#include "device/pack.cuh"
#include "ops/conv/dense/sm90_specialized/ring.cuh"

namespace jax_ops::dense::sm90_specialized {

template <int kBytes>
JAX_OPS_DEVICE void write_elements(void* to, const uint32_t (&elements)[kVectorBytes / kBytes]) {
  uint32_t words[4];
  JAX_OPS_UNROLL
  for (int i = 0; i < 4; ++i) {
    if constexpr (kBytes == 2)
      words[i] = device::pick_bytes(elements[2 * i], elements[2 * i + 1], 0x5410);
    if constexpr (kBytes == 4) words[i] = elements[i];
  }
  device::write_shared<kVectorBytes>(to, words);
}

// The slots that some windows need, in the channels of a group from one on. Offsets count elements.
struct Span {
  const char* data;
  int channels, first_line, slots;
  int position;  // of a row's first slot

  template <int kBytes>
  static JAX_OPS_DEVICE Span of(const SlotPlan& plan, int instance, int group, int channel,
                                int first_window, int last_window, int position) {
    const int64_t origin =
        instance * plan.instance_stride + (group * plan.channels + channel) * plan.channel_stride;
    const int first = plan.line_of(first_window),
              lines = plan.line_of(last_window) - first + 1 + plan.halo;
    return {static_cast<const char*>(plan.data) + origin * kBytes, plan.channels - channel, first,
            lines * plan.phases.divisor(), position};
  }
};

// `from` is negative for padding, and `to` past the span's end.
struct Slot {
  int from, to;

  static JAX_OPS_DEVICE Slot of(const SlotPlan& plan, const Span& span, int index) {
    const auto [line, phase] = plan.phases.divide(index);
    const auto [row, window] = plan.row_lines.divide(span.first_line + line);
    const int position = window * plan.stride + phase + span.position;
    const bool wanted = index < span.slots,
               exists = wanted && row < plan.batch && unsigned(position) < unsigned(plan.length);
    return {exists ? row * plan.batch_stride + position * plan.position_stride : -1,
            wanted ? phase * plan.phase_bytes + line * plan.line_bytes : -1};
  }
};

// The producer warps take tasks in turn, and the turns run on from one stage to the next.
template <int kBytes>
class Producer {
  static constexpr int kVector = kVectorBytes / kBytes, kRounds = kGathered / kVector;

 public:
  JAX_OPS_DEVICE explicit Producer(const Ring& ring)
      : ring_(ring), task_(ring.warp - ring.consumer_warps()) {}

  // Calls claim() before it writes to the stage, but after its first loads, so that the registers
  // are one more stage of the ring.
  template <typename Claim>
  JAX_OPS_DEVICE void fill(const SlotPlan& plan, const Span& span, char* stage, Claim claim) {
    const int tasks = (span.slots + kWarp - 1) / unsigned(kWarp) * plan.batches.divisor();
    JAX_OPS_ROLLED
    for (; task_ < tasks; task_ += ring_.producer_warps()) {
      const auto [block, batch] = plan.batches.divide(task_);
      const Slot slot = Slot::of(plan, span, block * kWarp + ring_.lane);
      const int first = batch * plan.rounds,
                end = least(first + plan.rounds, plan.strips.divisor());
      if (plan.piece_bytes) {
        claim(), copy(plan, span, slot, first, end, stage);
      } else if (kBytes == 2 && plan.channels_last) {
        claim(), gather(plan, span, slot, first, end, stage);
      } else if (end - first <= kRounds / 2) {
        turn<kRounds / 2, false>(plan, span, slot, first, end, stage, claim);
      } else if (end - first == kRounds && end * kVector <= span.channels) {
        turn<kRounds, true>(plan, span, slot, first, end, stage, claim);
      } else {
        turn<kRounds, false>(plan, span, slot, first, end, stage, claim);
      }
    }
    task_ -= tasks;
  }

  // The same for channels first, row by row of the batch. A lane's loads then differ by constants.
  template <typename Claim>
  JAX_OPS_DEVICE void fill_runs(const SlotPlan& plan, const Span& span, char* stage, Claim claim) {
    constexpr int kBlocks = run_blocks(kBytes);
    auto [row, window] = plan.row_lines.divide(span.first_line);
    JAX_OPS_ROLLED
    for (int first = 0, slots; first < span.slots; first += slots, ++row, window = 0) {
      // Of the row's slots, those from `low` to `high` are no padding.
      slots = least((plan.row_lines.divisor() - window) * plan.stride, span.slots - first);
      const int position = window * plan.stride + span.position, low = most(-position, 0),
                high = most(least(plan.length - position, slots), low);
      const int tasks =
          (slots + kBlocks * kWarp - 1) / unsigned(kBlocks * kWarp) * plan.strips.divisor();
      JAX_OPS_ROLLED
      for (; task_ < tasks; task_ += ring_.producer_warps()) {
        const auto [run, strip] = plan.strips.divide(task_);
        const int slot = run * kBlocks * kWarp + ring_.lane, channel = strip * kVector;
        const unsigned count = channel < span.channels ? high - low : 0;
        const char* from = address(span, row * plan.batch_stride + channel * plan.channel_stride) +
                           int64_t{position + slot} * kBytes;
        uint32_t elements[kBlocks][kVector] = {};
        JAX_OPS_UNROLL
        for (int i = 0; i < kBlocks; ++i) {
          JAX_OPS_UNROLL
          for (int e = 0; e < kVector; ++e) {
            device::read_if<kBytes>(unsigned(slot - low + i * kWarp) < count,
                                    from + (int64_t{plan.channel_stride} * e + i * kWarp) * kBytes,
                                    elements[i] + e);
          }
        }
        // As in `turn`, each lane sends a line of the next stage to L2.
        const int ahead = plan.strips.divisor() * kVector + ring_.lane % kVector,
                  along = ring_.lane / kVector * kWarp;
        if (plan.stride > 1 && unsigned(slot - low + along) < count &&
            channel + ahead < span.channels)
          device::prefetch(from + int64_t{ahead * plan.channel_stride + along} * kBytes);
        const auto [line, phase] = plan.phases.divide(first + slot);
        char* to =
            stage + strip * plan.strip_bytes + phase * plan.phase_bytes + line * kVectorBytes;
        claim();
        JAX_OPS_UNROLL
        for (int i = 0; i < kBlocks; ++i, to += plan.phases.quotient(kWarp) * kVectorBytes) {
          if (i * kWarp < slots - slot) write_elements<kBytes>(to, elements[i]);
        }
      }
      task_ -= tasks;
    }
  }

 private:
  // A vector of the stage, and how many of its elements exist.
  struct Vector {
    const char* from;
    char* to;
    int elements;
    bool wanted;
  };

  static JAX_OPS_DEVICE const char* address(const Span& span, uint32_t offset) {
    return span.data + uint64_t{offset} * kBytes;
  }

  // With channels last, the lanes of a round run along the strips of a few slots.
  JAX_OPS_DEVICE Vector locate(const SlotPlan& plan, const Span& span, Slot slot, int round,
                               char* stage) const {
    const auto [owner, strip] = plan.strips.divide(round * kWarp + ring_.lane);
    slot = {device::from_lane(slot.from, owner), device::from_lane(slot.to, owner)};
    return {address(span, slot.from + strip * kVector), stage + slot.to + strip * plan.strip_bytes,
            slot.from < 0 ? 0 : span.channels - strip * kVector, slot.to >= 0};
  }

  JAX_OPS_DEVICE void copy(const SlotPlan& plan, const Span& span, Slot slot, int first, int end,
                           char* stage) const {
    if (plan.piece_bytes == kVectorBytes) {
      JAX_OPS_UNROLL_BY_4
      for (int round = first; round < end; ++round) {
        const Vector vector = locate(plan, span, slot, round, stage);
        device::cp_async_if<kVectorBytes>(vector.wanted, vector.to, vector.from,
                                          vector.elements > 0);
      }
      return;
    }
    JAX_OPS_ROLLED
    for (int round = first; round < end; ++round) {
      const Vector vector = locate(plan, span, slot, round, stage);
      JAX_OPS_UNROLL
      for (int byte = 0; byte < kVectorBytes; byte += 4) {
        device::cp_async_if<4>(vector.wanted, vector.to + byte, vector.from + byte,
                               byte / kBytes < vector.elements);
      }
    }
  }

  // No asynchronous copy takes two bytes. Here and below, a branch between two loads would make the
  // second wait for the first.
  JAX_OPS_DEVICE void gather(const SlotPlan& plan, const Span& span, Slot slot, int first, int end,
                             char* stage) const {
    uint32_t elements[kRounds][kVector] = {};
    int places[kRounds];
    JAX_OPS_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      const Vector vector = locate(plan, span, slot, first + i, stage);
      places[i] = vector.wanted && first + i < end ? vector.to - stage : -1;
      const int count = places[i] < 0 ? 0 : vector.elements;
      JAX_OPS_UNROLL
      for (int e = 0; e < kVector; ++e)
        device::read_if<kBytes>(e < count, vector.from + e * kBytes, elements[i] + e);
    }
    JAX_OPS_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      if (places[i] >= 0) write_elements<kBytes>(stage + places[i], elements[i]);
    }
  }

  // With channels first, a lane keeps its slot. If the strips are whole, no element needs a test.
  template <int kStrips, bool kWhole, typename Claim>
  JAX_OPS_DEVICE void turn(const SlotPlan& plan, const Span& span, Slot slot, int first, int end,
                           char* stage, Claim claim) const {
    const char* from = address(span, slot.from + first * kVector * plan.channel_stride);
    const int64_t step = int64_t{plan.channel_stride} * kBytes;
    const int channels = slot.from < 0 ? 0 : least(span.channels, end * kVector) - first * kVector;
    uint32_t elements[kStrips][kVector] = {};
    JAX_OPS_UNROLL
    for (int i = 0; i < kStrips; ++i, from = device::advanced(from, kVector * step)) {
      JAX_OPS_UNROLL
      for (int e = 0; e < kVector; ++e)
        device::read_if<kBytes>(kWhole ? slot.from >= 0 : i * kVector + e < channels,
                                from + e * step, elements[i] + e);
    }
    // With a stride the consumers wait for these loads, so each lane sends one of the next stage's
    // channels to L2. To ask for every sector costs more than it gains.
    const int ahead = (plan.strips.divisor() + first) * kVector + ring_.lane % (kStrips * kVector);
    if (plan.phases.divisor() > 1 && slot.from >= 0 && ahead < span.channels)
      device::prefetch(address(span, slot.from + ahead * plan.channel_stride));
    char* to = stage + slot.to + first * plan.strip_bytes;
    claim();
    JAX_OPS_UNROLL
    for (int i = 0; i < kStrips; ++i, to += plan.strip_bytes) {
      if (slot.to >= 0 && (kWhole || first + i < end)) write_elements<kBytes>(to, elements[i]);
    }
  }

  const Ring& ring_;
  int task_;
};

}  // namespace jax_ops::dense::sm90_specialized
