#pragma once

#include "ops/conv/dense/common/staged_sums.cuh"
#include "ops/conv/dense/sm90_resident_tf32/fprop.cuh"
#include "ops/conv/dense/sm90_resident_tf32/weights.cuh"
#include "ops/conv/dense/sm90_resident_tf32/wgrad.cuh"

namespace jax_ops::dense::sm90_resident_tf32 {

// The wgrad's warpgroups come first, then the fprop's, and then one whose first thread fetches.
template <int N, bool kLast, bool kFused>
struct Kernel {
  static constexpr bool kNeedsHopper = true;
  using ForFprop = FpropWarpgroup<N, kLast, kFused>;
  using ForWgrad = WgradWarpgroup<N, kLast, kFused>;
  static constexpr int kConsumerThreads = kConsumers * kWarpgroupThreads;
  static constexpr int kThreads = kConsumerThreads + kWarpgroupThreads, kMinBlocks = 1;
  // Threads begin with 128.
  static constexpr int kProducerRegisters = 32, kConsumerRegisters = 160;

  Plan plan;
  device::TensorMap x_map, input_map, preactivation_map;

  static JAX_OPS_DEVICE void sync_consumers() {
    device::sync_some(kConsumers + 1, kConsumerThreads);
  }

  // The sums take the place of all else between two of these. One barrier is enough, but racecheck
  // 2025.3.1 then reports hazards across it, since warpgroups have had barriers of their own.
  static JAX_OPS_DEVICE void sync_all() {
    device::sync_some(kConsumers + 2, kThreads);
    device::sync_some(kConsumers + 2, kThreads);
  }

  JAX_OPS_DEVICE void fetch(const Block& block) const {
    const Fprop& p = plan.fprop;
    const bool pulls_back = kFused && plan.pullback;
    Ring ring(plan, 0);
    JAX_OPS_ROLLED
    for (int turn = 0; turn < block.tiles; ++turn) {
      const Tile tile(plan, block, turn);
      JAX_OPS_ROLLED
      for (int channel = 0; channel < int(p.channels); channel += plan.height) {
        JAX_OPS_ROLLED
        for (int tap = 0; tap < int(p.taps); tap += plan.stage_taps, ring.advance()) {
          ring.await_empty();
          device::Mbarrier& mbarrier = pulls_back ? ring.arrival() : ring.full();
          mbarrier.expect((1 + pulls_back) * plan.lines * plan.pitch * sizeof(float));
          locate_box<kLast>(
              plan, block, p.x, tile.row, channel, tile.position(p, tap), [&](auto... corner) {
                mbarrier.tma_load(ring.data(), x_map, corner...);
                if (pulls_back)
                  mbarrier.tma_load(ring.preactivation(), preactivation_map, corner...);
              });
        }
      }
    }
  }

  JAX_OPS_DEVICE void pull_back_stages(const Block& block, int me) const {
    Ring ring(plan, 0);
    JAX_OPS_ROLLED
    for (int left = block.tiles * plan.stages; left > 0; --left, ring.advance()) {
      ring.await_arrival();
      JAX_OPS_ROLLED
      for (int i = me * kQuad; i < plan.lines * plan.pitch; i += kPullbackThreads * kQuad) {
        Quad dy = Quad::load_shared(ring.data() + i);
        pull_back(plan.pullback.activation, Quad::load_shared(ring.preactivation() + i), dy);
        dy.store_shared(ring.data() + i);
      }
      device::fence_proxy_async();
      ring.full().arrive();
    }
  }

  JAX_OPS_DEVICE void finish(const Block& block) const {
    const Fprop& p = plan.fprop;
    store_gradients(plan.sums, block.split, (block.instance * p.groups + block.group) * p.channels,
                    p.channels, p.outs * p.taps, shared_at<float>(0), plan.sums_pitch,
                    {device::thread_index(), kConsumerThreads});
  }

  JAX_OPS_DEVICE void operator()() const {
    const int me = device::thread_index(), warpgroup = device::from_lane(me / kWarpgroupThreads, 0);
    const Block block(plan);
    Ring::prepare(plan, me);
    device::sync_block();
    if (warpgroup == kConsumers) {
      device::give_registers<kProducerRegisters>();
      if (me == kConsumerThreads) fetch(block);
      if (const int own = me - (kThreads - kPullbackThreads); kFused && plan.pullback && own >= 0)
        pull_back_stages(block, own);
      if (plan.has_wgrad) sync_all(), sync_all();
      return;
    }
    device::take_registers<kConsumerRegisters>();
    if (plan.has_wgrad && warpgroup < kWgradConsumers)
      ForWgrad::fetch_input(plan, block, input_map, 0);
    stage_parameters<N, typename ForFprop::Reader>(plan, block);
    sync_consumers();
    if (const int rank = warpgroup - (kConsumers - plan.warpgroups); rank >= 0) {
      ForFprop{plan, block, rank}.work();
      if (!plan.has_wgrad) return;
      sync_all();
    } else {
      ForWgrad wgrad{plan, block, input_map, warpgroup};
      wgrad.work();
      sync_all();
      wgrad.stage_gradients();
    }
    sync_all();
    finish(block);
  }
};

}  // namespace jax_ops::dense::sm90_resident_tf32
