// What the forward and the backward kernel share.
//
// A warp works on one channel. Each lane loads one aligned slot of kSpan inputs and gets the rest
// of its window from its neighbours' registers, so nothing is staged and no barrier is needed.
#pragma once

#include "ops/conv/depthwise/common/block.cuh"
#include "ops/conv/depthwise/common/prologue.cuh"
#include "ops/conv/depthwise/warp_shuffle/plan.h"

namespace jax_ops::depthwise::warp_shuffle {

// A lane's pack, between the kBefore and kAfter elements next to it in the warp.
template <int kBefore, int kAfter, typename T, int N>
JAX_OPS_DEVICE Pack<T, kBefore + N + kAfter> with_neighbours(const Pack<T, N>& own) {
  constexpr int kOwn = Pack<T, N>::kWords, kFirst = kBefore * sizeof(T) / 4;
  Pack<T, kBefore + N + kAfter> window;
  JAX_OPS_UNROLL
  for (int i = 0; i < window.kWords; ++i) {
    const int word = i - kFirst, lane = (word + kFirst * kOwn) / kOwn - kFirst;
    const uint32_t value = own.words[word - lane * kOwn];
    window.words[i] = lane < 0   ? device::from_lane_below(value, -lane)
                      : lane > 0 ? device::from_lane_above(value, lane)
                                 : value;
  }
  return window;
}

template <typename T, int kShape>
class ShuffleLane : public ChannelBlock<T, kWindowShapes[kShape].places()> {
 public:
  static constexpr int kLeft = kWindowShapes[kShape].left, kRight = kWindowShapes[kShape].right;
  static constexpr int kStride = kWindowShapes[kShape].stride;
  static constexpr int kPlaces = kLeft + kRight + 1, kOutputs = kSpan / kStride;
  static constexpr int kWindow = kLeft + kSpan + kRight;
  static constexpr bool kIrregular = kWindowShapes[kShape].irregular;
  using Counts = Pack<uint8_t, kOutputs>;

  struct Slot {
    int row;       // in the batch
    int position;  // of its first input; far outside the row if there is no such slot
  };

  using Base = ChannelBlock<T, kPlaces>;
  using Base::conv, Base::arrays, Base::instance, Base::part;

  const Plan& plan;
  int lane = device::thread_index() % kWarp, warps = device::thread_count() / kWarp;
  // The shuffle shows the compiler that the lanes agree.
  int first_pass =
      part * plan.passes_per_block + device::from_lane(device::thread_index() / kWarp, 0);
  int end_pass = least((part + 1) * plan.passes_per_block, plan.passes);
  int end_place = kLeft - int(this->conv.pad) + plan.span;
  // So many rows of the batch are followed by enough others that no array ends in their slots.
  int inner_rows =
      int(this->conv.batch) - (int(this->conv.channels) - this->channel_tile > kSpan ? 0 : kSpan);
  bool owner = plan.halo <= lane && lane < kWarp - plan.halo;

  JAX_OPS_DEVICE ShuffleLane(const Convolution& conv, const Plan& plan, const Arrays& arrays)
      : Base(conv, plan, arrays), plan(plan) {}

  // Slots are aligned in memory, so those of a row that is not begin a little before it.
  JAX_OPS_DEVICE Slot locate(int pass) const {
    const int slot = pass * (kWarp - 2 * plan.halo) + lane - plan.halo - (plan.gap & 1);
    const auto [row, index] = plan.slots_per_row.divide(most(slot, 0));
    const uint32_t rows_before =
        (instance * uint32_t(conv.batch) + row) * uint32_t(conv.channels) + this->channel_tile;
    const int early = kIrregular ? rows_before * uint32_t(conv.length) % kSpan : 0;
    const bool exists = pass < end_pass && unsigned(slot) < unsigned(plan.slots);
    return {row, exists ? (index - plan.gap) * kSpan - early : INT32_MAX - kSpan + 1};
  }

  // Elements [first, last) of the N at `offset` from the channel's first row lie within their row.
  template <int N>
  struct Piece {
    int64_t offset;
    int first, last;
    bool may_overread;

    JAX_OPS_DEVICE bool whole() const { return first <= 0 && last >= N; }
    JAX_OPS_DEVICE bool empty() const { return kIrregular ? first >= N || last <= 0 : !whole(); }

    // The elements of other rows come along, until they are `trimmed` off: to do so here would be
    // to wait for the load.
    JAX_OPS_DEVICE Pack<T, N> load(const T* data, bool wanted = true) const {
      const bool fits = !kIrregular || may_overread || whole();
      Pack<T, N> pack{};
      pack.load_if(wanted && !empty() && fits, data + offset);
      if (JAX_OPS_LIKELY(fits || empty() || !wanted)) return pack;
      return pack.load_each(data + offset, first, last);
    }

    JAX_OPS_DEVICE Pack<T, N> trimmed(Pack<T, N> pack) const {
      if (!kIrregular || JAX_OPS_LIKELY(whole() || empty())) return pack;
      const uint32_t own = (1 << least(last, N)) - (1 << most(first, 0));
      JAX_OPS_UNROLL
      for (int i = 0; i < N; ++i) {
        const uint32_t other_half = kIsHalf<T> ? 0xffff0000 >> i % 2 * 16 : 0;
        if (!(own >> i & 1)) pack.words[i * sizeof(T) / 4] &= other_half;
      }
      return pack;
    }

    JAX_OPS_DEVICE void store(T* data, const float* values, bool wanted) const {
      const auto pack = Pack<T, N>::of(values);
      pack.store_if(wanted && whole(), data + offset);
      if (!JAX_OPS_LIKELY(whole() || empty() || !wanted))
        pack.store_each(data + offset, first, last);
    }
  };

  template <int N>
  JAX_OPS_DEVICE Piece<N> piece(int row, int position, int64_t length) const {
    return {this->row_offset(row, length) + position, -position, int(length) - position,
            row < inner_rows};
  }

  JAX_OPS_DEVICE Piece<kSpan> inputs(Slot slot) const {
    return piece<kSpan>(slot.row, slot.position, conv.length);
  }

  JAX_OPS_DEVICE Piece<kOutputs> outputs(Slot slot) const {
    return piece<kOutputs>(slot.row, slot.position >> (kStride - 1), conv.out_length);
  }

  // The block's channel of an array that every pass uses, so that none looks for it again.
  JAX_OPS_DEVICE Signal channel_of(const Signal& signal) const {
    T* first = signal.data ? signal.at<T>(instance, 0, this->channel_tile, 0) : nullptr;
    return {.data = device::keep(first), .batch_stride = signal.batch_stride};
  }

  // A piece of a neighbour, whose rows are whole slots.
  template <int N>
  JAX_OPS_DEVICE Pack<T, N> load(const Signal& signal, Slot slot, Piece<N> at) const {
    Pack<T, N> pack{};
    if (signal.data)
      pack.load_if(at.whole(), signal.at<T>(instance, slot.row, this->channel_tile, 0) - at.first);
    return pack;
  }

  template <int N>
  JAX_OPS_DEVICE void store(const Signal& signal, Slot slot, Piece<N> at,
                            const float* values) const {
    if (signal.data)
      Pack<T, N>::of(values).store_if(
          owner && at.whole(), signal.at<T>(instance, slot.row, this->channel_tile, 0) - at.first);
  }

  // Only for a slot that begins before its row.
  JAX_OPS_DEVICE Piece<kSpan> state(Slot slot) const {
    return piece<kSpan>(slot.row, slot.position + static_cast<int>(conv.pad), conv.pad);
  }

  // The state takes the place of the padding in the gap before a row.
  JAX_OPS_DEVICE void read_window(Slot slot, Pack<T, kSpan> own, float (&window)[kWindow]) const {
    if (kIrregular && !JAX_OPS_LIKELY(!arrays.state.data || slot.position >= 0)) {
      const auto at = state(slot);
      const auto before =
          own.load_each(this->operand(arrays.state, conv.pad) + at.offset, at.first, at.last);
      JAX_OPS_UNROLL
      for (int i = 0; i < own.kWords; ++i) own.words[i] |= before.words[i];
    }
    const auto packed = with_neighbours<kLeft, kRight>(own);
    JAX_OPS_UNROLL
    for (int i = 0; i < kWindow; ++i) window[i] = packed[i];
    // With a stride, nvcc would unpack an input again for each of its many taps.
    JAX_OPS_UNROLL
    for (int i = 0; i < kWindow - 1 && kStride > 1 && kIsHalf<T>; ++i)
      window[i] = device::as_float(uint32_t(device::keep(int(device::as_bits(window[i])))));
  }

  JAX_OPS_DEVICE bool has_taps() const { return kIrregular && arrays.taps.data; }

  // How many of each output's last taps count: none where there is no output.
  JAX_OPS_DEVICE Counts count_taps(Slot slot) const {
    const auto at = outputs(slot);
    Counts counts{};
    if (at.empty()) return counts;
    if (has_taps()) {
      const uint8_t* from =
          arrays.taps.template of<uint8_t>(instance) + slot.row * conv.out_length + slot.position;
      if (!kIrregular || (at.whole() && Counts::aligned(from))) return Counts::load(from);
      return Counts::load_each(from, at.first, at.last);
    }
    JAX_OPS_UNROLL
    for (int u = 0; u < kOutputs; ++u)
      counts.set_bits(u, at.first <= u && u < at.last ? plan.span : 0);
    return counts;
  }

  // Whether some lane that has outputs lacks some of their taps.
  JAX_OPS_DEVICE bool any_short(Slot slot, const Counts& counts) const {
    return device::any_lane(!counts.all_equal(plan.span) && !outputs(slot).empty());
  }

  // Calls visit(place, u) for each place in use, and each u below kCount whose tap counts there by
  // counts[output_of(place, u)].
  template <int kCount, int N, typename OutputOf, typename Visit>
  JAX_OPS_DEVICE void each_tap(bool masked, const Pack<uint8_t, N>& counts, OutputOf output_of,
                               Visit visit) const {
    const auto run = [&]<bool kMasked>(std::bool_constant<kMasked>) {
      JAX_OPS_UNROLL
      for (int place = 0; place < kPlaces; ++place) {
        if (!plan.places.in_use(place)) continue;
        // Carries into the top bit of each count that reaches this place.
        const uint32_t lift = (0x80 - (end_place - place)) * 0x01010101u;
        JAX_OPS_UNROLL
        for (int u = 0; u < kCount; ++u) {
          const int at = output_of(place, u);
          if (!kMasked || (counts.words[at / 4] + lift) & 0x80u << at % 4 * 8) visit(place, u);
        }
      }
    };
    JAX_OPS_LIKELY(!masked) ? run(std::false_type{}) : run(std::true_type{});
  }

  JAX_OPS_DEVICE void convolve(const float (&window)[kWindow], bool masked, const Counts& counts,
                               float (&sums)[kOutputs]) const {
    JAX_OPS_UNROLL
    for (int u = 0; u < kOutputs; ++u) sums[u] = this->bias;
    each_tap<kOutputs>(
        masked && has_taps(), counts, [](int, int u) { return u; },
        [&](int place, int u) { sums[u] += this->weights[place] * window[u * kStride + place]; });
  }

  // Calls use(slot, load(slot)) for each of the warp's passes, with the next one in flight.
  template <typename Load, typename Use>
  JAX_OPS_DEVICE void run(Load load, Use use) {
    Slot next = locate(first_pass);
    auto loaded = load(next);
    this->load_parameters();
    JAX_OPS_ROLLED
    for (int pass = first_pass; pass < end_pass; pass += warps) {
      const Slot slot = next;
      const auto current = loaded;
      if (pass + warps < end_pass) loaded = load(next = locate(pass + warps));
      use(slot, current);
    }
  }
};

}  // namespace jax_ops::depthwise::warp_shuffle
