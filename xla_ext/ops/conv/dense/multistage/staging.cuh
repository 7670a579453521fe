// Takes a stage's float32 dy from channels last to its panels through registers, while the stage
// before is multiplied. On the way it is summed, rounded and transposed.
#pragma once

#include "device/block.cuh"
#include "ops/conv/dense/common/rounding.cuh"
#include "ops/conv/dense/common/stage.cuh"

namespace jax_ops::dense::multistage {

// Thread t keeps to column t % N, and has one step of it on its way at a time.
template <int N>
class RegisterStaging {
  static constexpr int kStep = kStepBytes / sizeof(float);

 public:
  JAX_OPS_DEVICE explicit RegisterStaging(const Wgrad& c) : c_(c) {}

  // For so many `windows` from `first` on, and the outs from `at`'s channel on.
  JAX_OPS_DEVICE void start(const Corner& at, int64_t first, int windows, char* panels) {
    const unsigned me = device::thread_index_anew(), out = at.channel + me % N;
    panels_ = panels - device::shared<char>();
    window_ = me / N * kStep;
    end_ = window_ < stride() && out < c_.outs ? windows : 0;
    from_ = c_.dy.at<float>(at.instance, at.row, at.group * c_.outs + out, first + window_);
    load();
  }

  // Stores the step that is on its way, if any, adds it to `total`, and sends for the next.
  JAX_OPS_DEVICE void advance(float& total) {
    if (window_ >= end_) return;
    const unsigned column = unsigned(device::thread_index()) % N;
    JAX_OPS_UNROLL
    for (int half = 0; half < 2; ++half) {
      total += round_vector(held_[half]);
      held_[half].store_shared(shared_at<float>(
          panels_ + device::panel_offset(N, column, 4 * window_ + half * kVectorBytes)));
    }
    window_ += stride(), from_ += stride() * c_.dy.position_stride;
    load();
  }

  JAX_OPS_DEVICE void finish(float& total) {
    JAX_OPS_ROLLED
    while (window_ < end_) advance(total);
  }

 private:
  static JAX_OPS_DEVICE unsigned stride() { return unsigned(device::thread_count()) / N * kStep; }

  JAX_OPS_DEVICE void load() {
    const int left = end_ - window_;
    const float* from = from_;
    held_[0] = held_[1] = {};
    JAX_OPS_UNROLL
    for (int i = 0; i < kStep; ++i, from = device::advanced(from, 4 * c_.dy.position_stride))
      device::read_if<4>(i < left, from, held_[i / 4].words + i % 4);
  }

  const Wgrad& c_;
  const float* from_ = nullptr;
  unsigned panels_ = 0, window_ = 0, end_ = 0;
  Pack<float, 4> held_[2];
};

}  // namespace jax_ops::dense::multistage
