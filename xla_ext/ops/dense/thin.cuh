// What the two thin kernels share: a warp's squares, the terms of a window, and their products.
#pragma once

#include "device/activation.cuh"
#include "device/matrix.cuh"
#include "device/pack.cuh"
#include "ops/dense/thin_plan.h"

namespace jax_ops::dense {

// Every 16-bit value is a TF32 value too, so all types multiply as that.
template <typename T>
JAX_OPS_DEVICE uint32_t as_factor(float value) {
  return kIsHalf<T> ? device::as_bits(value) : device::round_tf32(device::as_bits(value));
}

// Adds a step of the product of a lane's four rows and a column to the sums of that column.
template <int kDepth, int kSums>
JAX_OPS_DEVICE void multiply_square(float (&sums)[4][kSums], const uint32_t (&rows)[4][kDepth],
                                    const uint32_t (&factors)[kDepth], int column, int step) {
  JAX_OPS_UNROLL
  for (int i = 0; i < 4; i += 2) {
    device::multiply_pairs(sums[i] + 2 * column, sums[i + 1] + 2 * column, rows[i] + 2 * step,
                           rows[i + 1] + 2 * step, factors + 2 * step);
  }
}

// A *line* of a square is adjacent in memory: a channel or, if kLast, a window.
template <typename T, bool kLast>
class ThinWarp {
  static constexpr int kNowhere = -(1 << 30);

 public:
  // A term of window 0: where it lies in a row of the thin side, and at which position.
  struct Term {
    int offset, position;

    JAX_OPS_DEVICE bool exists() const { return position != kNowhere; }
  };

  struct Square {
    int row, window;
  };

  JAX_OPS_DEVICE explicit ThinWarp(const ThinPlan& plan)
      : g(device::thread_index() % kWarp / 4), q(device::thread_index() % 4), plan_(plan) {
    const auto [tiles_before, tile] = plan.channel_tiles.divide(device::block_index());
    const auto [own_part, own_group] = plan.groups.divide(tiles_before);
    const auto [own_along, own_across] =
        plan.across.divide(device::from_lane(device::thread_index() / kWarp, 0));
    part = own_part, group = own_group, along = own_along, across = own_across;
    first_channel = (tile * plan.across.divisor() + across) * kSquare;
  }

  JAX_OPS_DEVICE Square square(int item) const {
    const auto [row, tile] = plan_.window_tiles.divide(item);
    return {row, tile * plan_.tile_step - plan_.halo + along * plan_.square_step};
  }

  JAX_OPS_DEVICE int64_t line_stride() const {
    return kLast ? plan_.wide.position_stride : plan_.wide.channel_stride;
  }

  JAX_OPS_DEVICE int64_t offset(Square at, int line, int element) const {
    const Signal& wide = plan_.wide;
    return group * wide.group_stride + at.row * wide.batch_stride +
           (line + (kLast ? at.window : first_channel)) * line_stride() +
           (element + (kLast ? first_channel : at.window));
  }

  JAX_OPS_DEVICE bool has(Square at, int line, int element) const {
    return first_channel + (kLast ? element : line) < plan_.channels &&
           unsigned(at.window + (kLast ? line : element)) < unsigned(plan_.wide.length);
  }

  JAX_OPS_DEVICE bool has_all(Square at) const {
    return (first_channel + kSquare <= plan_.channels) & (at.window >= 0) &
           (at.window + kSquare <= int(plan_.wide.length));
  }

  JAX_OPS_DEVICE Term term(int index) const {
    const auto [channel, tap] = plan_.taps.divide(least(index, plan_.terms - 1));
    const int position = tap * plan_.dilation - plan_.pad;
    return {channel * int(plan_.thin.channel_stride) + position * int(plan_.thin.position_stride),
            index < plan_.terms ? position : kNowhere};
  }

  JAX_OPS_DEVICE bool is_inside(Term term, int window) const {
    return unsigned(window * plan_.stride.divisor() + term.position) < unsigned(plan_.thin.length);
  }

  // Whether all of the square's windows exist, and none of them takes in padding.
  JAX_OPS_DEVICE bool is_inside(Square at) const {
    return plan_.first_inside <= at.window && at.window + kSquare <= plan_.end_inside;
  }

  JAX_OPS_DEVICE const T* address(Square at, Term term, int window) const {
    return static_cast<const T*>(plan_.thin.data) + plan_.thin.offset(group, at.row, 0, 0) +
           ((at.window + window) * plan_.window_stride + term.offset);
  }

  // Terms of the square's windows `first + window_of(i)`, with zeros for padding. Away from a
  // row's ends only terms that are not `needed` are zero, and near them windows that are not
  // `wanted`.
  template <int kTerms, int kWindows, typename WindowOf, typename Needed, typename Wanted>
  JAX_OPS_DEVICE void load(Square at, const Term (&terms)[kTerms], int first, WindowOf window_of,
                           Needed needed, Wanted wanted,
                           Pack<T, 1> (&values)[kTerms][kWindows]) const {
    const auto run = [&](auto is_there) {
      JAX_OPS_UNROLL
      for (int term = 0; term < kTerms; ++term) {
        if (term > 0 && term * (kThinTerms / kTerms) >= plan_.terms) break;
        const T* from = device::keep(address(at, terms[term], first));
        JAX_OPS_UNROLL
        for (int i = 0; i < kWindows; ++i) {
          values[term][i] = {};
          values[term][i].load_if(is_there(terms[term], first + window_of(i)),
                                  from + int64_t{plan_.window_stride} * window_of(i));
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

  // Zero if there is none.
  JAX_OPS_DEVICE uint32_t weight(int channel, int term) const {
    const Operand& weight = plan_.weight;
    const int index = weight_index(nearest(channel), least(term, plan_.terms - 1));
    const float value =
        load_as<float>(weight.data, weight.type, group * weight.group_stride + index);
    const bool exists = first_channel + channel < plan_.channels && term < plan_.terms;
    return as_factor<float>(exists ? value : 0);
  }

  const int g, q;  // as in `multiply_pairs`
  int part, group, along, across, first_channel;

 private:
  const ThinPlan& plan_;
};

}  // namespace jax_ops::dense
