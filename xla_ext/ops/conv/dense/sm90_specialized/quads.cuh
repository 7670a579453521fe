// Fetches the quads of a wgrad's stage, and reads them as the tensor cores take their rows.
#pragma once

#include "device/boxes.cuh"
#include "device/pack.cuh"
#include "ops/conv/dense/sm90_specialized/plan.h"

namespace jax_ops::dense::sm90_specialized {

// Where a box begins. With channels first, that is one of the four that begin at its octet.
struct QuadCorner {
  int octet, position, group, row;
};

template <bool kLast>
JAX_OPS_DEVICE void fetch_box(device::Mbarrier& mbarrier, const device::TensorMap& map,
                              const QuadPlan& plan, QuadCorner at, int box, bool rounded,
                              char* stage) {
  const int vector = kLast ? 8 * at.octet : (box * plan.length + at.position) >> 2;
  mbarrier.add_bytes(plan.box_bytes);
  mbarrier.tma_load(stage + plan.offset + box * plan.box_pitch, map, vector * (1 + rounded),
                    kLast ? at.position : 8 * at.octet, at.group, at.row);
}

// Lanes 4 * g to 4 * g + 3 have one quad at one tap, and lane 4 * g + q has the windows q and q + 4
// of each step.
template <bool kLast>
class QuadReader {
 public:
  using Step = Pack<float, kQuad>[2];

  // The quad for `g` in an octet. Eight lanes read a panel at once, and must meet in no bank.
  static JAX_OPS_DEVICE int spread(const QuadPlan& plan, int g) {
    return kLast && plan.stride % 2 ? g / 2 + g % 2 * 4 : g;
  }

  // The tap lies `distance` positions into each of a row's `windows`, and `within` into its box.
  JAX_OPS_DEVICE QuadReader(const QuadPlan& plan, int quad, int distance, int within, int windows)
      : plan_(plan) {
    const int q = device::thread_index() % 4;
    JAX_OPS_UNROLL
    for (int half = 0; half < 1 + kLast; ++half) {
      const int position = within + (q + 4 * half) * plan.stride;
      offsets_[half] = device::keep(
          plan.offset + (kLast ? quad / 8 * plan.box_pitch +
                                     device::panel_offset(0, position, quad % 8 * kVectorBytes)
                               : quad * plan.pitch + position * kElement));
    }
    const auto windows_before = [&](int position) -> int {
      return (most(position + plan.pad - distance, 0) + plan.stride - 1u) / plan.stride;
    };
    const int first = windows_before(0);
    first_ = device::keep(first - q);
    count_ = device::keep(most(least(windows_before(plan.length), windows) - first, 0));
  }

  // For each step of a stage that begins at `window`, calls use(the lane's quads), starts the next
  // step's reads, and calls wait(). Padding is zeros, and so is all past the last window.
  template <typename Use, typename Wait>
  JAX_OPS_DEVICE void walk(const char* stage, int window, int steps, Use use, Wait wait) const {
    Step next;
    if constexpr (!kLast) stage += offsets_[0];
    read(stage, next);
    window -= first_;
    JAX_OPS_ROLLED
    for (int step = 0; step < steps; ++step, window += kStepWindows) {
      Step quads;
      JAX_OPS_UNROLL
      for (int i = 0; i < 2 * kQuad; ++i) {
        const bool exists = unsigned(window + i / kQuad * 4) < unsigned(count_);
        quads[i / kQuad].words[i % kQuad] = exists ? next[i / kQuad].words[i % kQuad] : 0;
      }
      use(quads);
      stage += kStepWindows * plan_.stride * (kLast ? device::kPanelLineBytes : kElement);
      if (step + 1 < steps) read(stage, next);
      wait();
    }
  }

 private:
  static constexpr int kElement = sizeof(float);

  JAX_OPS_DEVICE void read(const char* stage, Step& quads) const {
    JAX_OPS_UNROLL
    for (int half = 0; half < 2; ++half) {
      if constexpr (kLast)
        device::read_shared<kVectorBytes>(stage + offsets_[half], quads[half].words);
      JAX_OPS_UNROLL
      for (int i = 0; i < kQuad && !kLast; ++i)
        device::read_shared<kElement>(stage + plan_.origins[half * kQuad + i],
                                      quads[half].words + i);
    }
  }

  const QuadPlan& plan_;
  int offsets_[1 + kLast];
  int first_, count_;  // of the windows at which the tap meets the row
};

}  // namespace jax_ops::dense::sm90_specialized
