// How producers and consumers hand the stages of a ring to each other.
#pragma once

#include "device/block.cuh"
#include "device/boxes.cuh"

namespace jax_ops::dense {

// One thread's way round the ring. The mbarriers for when a stage is full come first, then those
// for when it is empty, and then any of the kernel's own. Every thread arrives for itself:
// compute-sanitizer cannot follow a lane that speaks for its warp.
template <typename Plan, int kMaxDepth>
class BasicRing {
 public:
  JAX_OPS_DEVICE explicit BasicRing(const Plan& plan, int stage = 0, int laps = 0)
      : plan(plan), stage(stage), parity_(laps & 1) {}

  static JAX_OPS_DEVICE device::Mbarrier& mbarrier(const Plan& plan, int index) {
    return shared_at<device::Mbarrier>(plan.mbarriers_offset)[index];
  }

  JAX_OPS_DEVICE device::Mbarrier& full() const { return mbarrier(plan, stage); }
  JAX_OPS_DEVICE void await_full() const { full().await(parity_); }
  JAX_OPS_DEVICE void await_empty() const { empty().await(parity_ ^ 1); }
  JAX_OPS_DEVICE void leave_empty() { empty().arrive(), advance(); }

  JAX_OPS_DEVICE void advance() {
    if (++stage == plan.depth) stage = 0, parity_ ^= 1;
  }

  const Plan& plan;
  int stage;

 protected:
  JAX_OPS_DEVICE device::Mbarrier& empty() const { return mbarrier(plan, kMaxDepth + stage); }

  int parity_;
};

}  // namespace jax_ops::dense
