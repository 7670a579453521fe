// The warps' roles, and the consumers' mainloop.
#pragma once

#include "ops/conv/dense/common/ring.cuh"
#include "ops/conv/dense/sm90_specialized/plan.h"

namespace jax_ops::dense::sm90_specialized {

class Ring : public BasicRing<Plan, kMaxDepth> {
 public:
  JAX_OPS_DEVICE explicit Ring(const Plan& plan) : BasicRing(plan) {}

  JAX_OPS_DEVICE int consumer_warps() const { return 4 * plan.consumers; }
  JAX_OPS_DEVICE int producer_warps() const {
    return device::thread_count() / kWarp - consumer_warps();
  }

  // Runs one of the two on each warp.
  template <bool kWide, typename Load, typename Multiply>
  JAX_OPS_DEVICE void divide(Load load, Multiply multiply) const {
    if (device::thread_index() <= 2 * kMaxDepth)
      mbarrier(plan, device::thread_index())
          .prepare(kWarp * (lane < kMaxDepth ? producer_warps() : consumer_warps()));
    device::sync_block();
    if (warp >= consumer_warps()) {
      if constexpr (kWide) device::give_registers<80>();
      load();
    } else {
      if constexpr (kWide) device::take_registers<176>();
      multiply();
    }
  }

  JAX_OPS_DEVICE void leave_full() {
    plan.x.piece_bytes ? full().arrive_after_copies() : full().arrive();
    advance();
  }

  // A barrier for the consumers alone, which can be used once.
  JAX_OPS_DEVICE void sync_consumers() const {
    mbarrier(plan, 2 * kMaxDepth).arrive();
    mbarrier(plan, 2 * kMaxDepth).await(0);
  }

  const int warp = device::from_lane(device::thread_index() / kWarp, 0),
            lane = device::thread_index() % kWarp;
};

// The two 16-bit types share their kernels, which differ in a few instructions.
template <int kBytes, typename Visit>
JAX_OPS_DEVICE void visit_element(Type type, Visit visit) {
  if constexpr (kBytes == 4) {
    visit(float{});
  } else {
    type == Type::kF16 ? visit(f16{}) : visit(bf16{});
  }
}

// Multiplies `steps` steps by the strips at `b`. read(is last, locate(step), rows) fills `rows`
// while the tensor cores take the few steps before. The compiler keeps products in flight only in
// straight code, so each batch of steps ends with a wait.
template <typename T, int N, int kTiles, typename Locate, typename Read>
JAX_OPS_DEVICE void multiply_steps(float (&sums)[kTiles][N / 2], int steps, const char* b,
                                   Locate locate, Read read) {
  constexpr TileShape kShape{N, kTiles};
  constexpr int kMostAtOnce = kShape.is_wide() || (kTiles == 2 && N == 32) ? 1
                              : kTiles == 1 && N != 64                     ? 3
                                                                           : 2;
  int step = 0;
  const auto run = [&]<int kSteps>(std::integral_constant<int, kSteps>) {
    constexpr int kFew = kSteps % kMostAtOnce == 0 ? kMostAtOnce : 1;
    int offsets[kSteps];
    JAX_OPS_UNROLL
    for (int i = 0; i < kSteps; ++i) offsets[i] = locate(step + i);
    JAX_OPS_UNROLL
    for (int first = 0; first < kSteps; first += kFew) {
      uint32_t rows[kFew][kTiles][4];
      if (first >= 2 * kMostAtOnce) device::wgmma_wait<1>(sums);
      JAX_OPS_UNROLL
      for (int i = 0; i < kFew; ++i)
        read(first + i == kSteps - 1 && step + kSteps == steps, offsets[first + i], rows[i]);
      device::wgmma_async<T, N, false>(sums, rows, b, N, step + first);
    }
    device::wgmma_wait<0>(sums);
    step += kSteps;
  };
  constexpr int kLongest = kShape.batch();
  JAX_OPS_ROLLED
  while (step + kLongest <= steps) run(std::integral_constant<int, kLongest>{});
  if (kLongest > 6 && step + 6 <= steps) run(std::integral_constant<int, 6>{});
  if (kLongest > 6 && step + 4 <= steps) run(std::integral_constant<int, 4>{});
  if (step + 3 <= steps) run(std::integral_constant<int, 3>{});
  if (step + 2 <= steps) run(std::integral_constant<int, 2>{});
  if (step < steps) run(std::integral_constant<int, 1>{});
}

}  // namespace jax_ops::dense::sm90_specialized
