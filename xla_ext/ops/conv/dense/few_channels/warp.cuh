// What spread and gather share: a warp's squares, the terms of a window, and their products, which
// are TF32 for every type.
#pragma once

#include <utility>

#include "ops/conv/dense/common/rounding.cuh"
#include "ops/conv/dense/few_channels/plan.h"
#include "ops/conv/epilogue.cuh"

namespace jax_ops::dense::few_channels {

// Adds a step of the product of a lane's four rows and a column to the sums of that column.
template <int kDepth, int kSums>
JAX_OPS_DEVICE void multiply_square(float (&sums)[4][kSums], const uint32_t (&rows)[4][kDepth],
                                    const uint32_t (&factors)[kDepth], int column, int step) {
  JAX_OPS_UNROLL
  for (int i = 0; i < 4; i += 2) {
    device::mma_m16n8k8(sums[i] + 2 * column, sums[i + 1] + 2 * column, rows[i] + 2 * step,
                        rows[i + 1] + 2 * step, factors + 2 * step);
  }
}

// A *line* of a square is adjacent in memory: a channel or, if kLast, a window.
template <typename T, bool kLast>
class SquareWarp {
  static constexpr int kNowhere = -(1 << 30);

 public:
  // A term of a square that begins at window 0: where it lies in a row of the thin side, and at
  // which position.
  struct Term {
    int offset, position;

    JAX_OPS_DEVICE bool exists() const { return position != kNowhere; }
  };

  struct Square {
    int row, window;
  };

  JAX_OPS_DEVICE explicit SquareWarp(const BasePlan& plan)
      : g(device::thread_index() >> 2 & 7),
        q(device::thread_index() & 3),
        index(device::from_lane(device::thread_index() >> 5, 0)),
        plan_(plan) {
    const auto [tiles_before, tile] = plan.channel_tiles.divide(device::block_index());
    const auto [own_split, own_instance] = plan.instances.divide(tiles_before);
    const auto [own_along, own_across] = plan.across.divide(index);
    split = own_split, instance = own_instance, along = own_along, across = own_across;
    first_channel = (tile * plan.across.divisor() + across) * kSquare;
    thin_ =
        device::keep(static_cast<const T*>(plan.thin.data) + instance * plan.thin.instance_stride);
  }

  JAX_OPS_DEVICE Square square(int item) const {
    const auto [row, tile] = plan_.window_tiles.divide(item);
    return {row, tile * plan_.tile_step - plan_.halo + along * plan_.square_step};
  }

  JAX_OPS_DEVICE int64_t line_stride() const {
    return kLast ? plan_.wide.position_stride : plan_.wide.channel_stride;
  }

  // An element of the square that begins at window 0 of row 0, in an array like the wide side.
  JAX_OPS_DEVICE T* wide(void* array, int line, int element) const {
    return static_cast<T*>(array) + instance * plan_.wide.instance_stride +
           (line + (kLast ? 0 : first_channel)) * line_stride() +
           (element + (kLast ? first_channel : 0));
  }

  // The same element of another square.
  template <typename Element>
  JAX_OPS_DEVICE Element* moved(Element* element, Square to) const {
    return element + (int64_t{to.row} * plan_.wide.batch_stride +
                      int64_t{to.window} * (kLast ? int(line_stride()) : 1));
  }

  JAX_OPS_DEVICE bool has(Square at, int line, int element) const {
    return first_channel + (kLast ? element : line) < plan_.channels &&
           unsigned(at.window + (kLast ? line : element)) < unsigned(plan_.wide.length);
  }

  JAX_OPS_DEVICE bool has_all(Square at) const {
    return (first_channel + kSquare <= plan_.channels) & (at.window >= 0) &
           (at.window + kSquare <= int(plan_.wide.length));
  }

  JAX_OPS_DEVICE Term term_at(int channel, int position) const {
    return {channel * int(plan_.thin.channel_stride) + position * int(plan_.thin.position_stride),
            position};
  }

  JAX_OPS_DEVICE Term term(int index, int window) const {
    const auto [channel, tap] = plan_.taps.divide(least(index, plan_.terms - 1));
    const Term term =
        term_at(channel, window * plan_.stride.divisor() + tap * plan_.dilation - plan_.pad);
    return {device::keep(term.offset),
            device::keep(index < plan_.terms ? term.position : kNowhere)};
  }

  JAX_OPS_DEVICE bool is_inside(Term term, int window) const {
    return unsigned(window * plan_.stride.divisor() + term.position) < unsigned(plan_.thin.length);
  }

  // Whether all of the square's windows exist, and none of them takes in padding.
  JAX_OPS_DEVICE bool is_inside(Square at) const {
    return plan_.first_inside <= at.window && at.window + kSquare <= plan_.end_inside;
  }

  JAX_OPS_DEVICE const T* address(Square at, Term term) const {
    return thin_ + int64_t{at.row} * int(plan_.thin.batch_stride) +
           (at.window * plan_.window_stride + term.offset);
  }

  // Those terms `window_of(i)` windows on, with zeros for padding. Away from a row's ends only
  // terms that are not `needed` are zero, and near them windows that are not `wanted`.
  template <int kTerms, int kWindows, typename WindowOf, typename Needed, typename Wanted>
  JAX_OPS_DEVICE void load(Square at, const Term (&terms)[kTerms], WindowOf window_of,
                           Needed needed, Wanted wanted,
                           Pack<T, 1> (&values)[kTerms][kWindows]) const {
    const int64_t window_bytes = plan_.window_stride * int64_t{sizeof(T)};
    const auto run = [&](auto is_there) {
      JAX_OPS_UNROLL
      for (int term = 0; term < kTerms; ++term) {
        if (term > 0 && term * (kThinTerms / kTerms) >= plan_.terms) break;
        const T* from = address(at, terms[term]);
        JAX_OPS_UNROLL
        for (int i = 0; i < kWindows; ++i) {
          if (i > 0)
            from = device::advanced(from, (window_of(i) - window_of(i - 1)) * window_bytes);
          values[term][i] = {};
          values[term][i].load_if(is_there(terms[term], window_of(i)), from);
        }
      }
    };
    if (JAX_OPS_LIKELY(is_inside(at))) return run([&](Term term, int) { return needed(term); });
    run([&](Term term, int window) {
      return wanted(window) && is_inside(term, at.window + window);
    });
  }

  JAX_OPS_DEVICE int weight_index(int channel, int term) const {
    const auto [thin_channel, tap] = plan_.taps.divide(term);
    return plan_.origin + thin_channel * plan_.thin_stride + tap * plan_.tap_stride +
           channel * plan_.wide_stride;
  }

  // A channel of the square, or else the layer's last.
  JAX_OPS_DEVICE int nearest(int channel) const {
    return least(first_channel + channel, plan_.channels - 1);
  }

  // Sets factor(i, j) to the weight of channel_of(i) and term_of(j), or to zero if there is none.
  template <typename ChannelOf, typename TermOf, typename Factor, int kChannels, int kTerms>
  JAX_OPS_DEVICE void load_weights(ChannelOf channel_of, TermOf term_of, Factor factor,
                                   std::integer_sequence<int, kChannels, kTerms>) const {
    const auto run = [&]<typename W>(W) {
      const W* weights = plan_.weight.of<W>(instance);
      const int64_t bytes = plan_.wide_stride * int64_t{sizeof(W)};
      JAX_OPS_UNROLL
      for (int j = 0; j < kTerms; ++j) {
        const W* from = weights + weight_index(first_channel + channel_of(0), term_of(j));
        JAX_OPS_UNROLL
        for (int i = 0; i < kChannels; ++i) {
          if (i > 0) from = device::advanced(from, (channel_of(i) - channel_of(i - 1)) * bytes);
          Pack<W, 1> weight{};
          weight.load_if(first_channel + channel_of(i) < plan_.channels && term_of(j) < plan_.terms,
                         from);
          factor(i, j) = as_factor<W>(weight[0]);
        }
      }
    };
    const Type type = plan_.weight.type;
    type == Type::kF32 ? run(float{}) : type == Type::kF16 ? run(f16{}) : run(bf16{});
  }

  const int g, q;   // as in `mma_m16n8k8`
  const int index;  // in the block
  int split, instance, along, across, first_channel;

 private:
  const BasePlan& plan_;
  const T* thin_;
};

}  // namespace jax_ops::dense::few_channels
