#pragma once

#include "ops/dense/relay_correlation.cuh"
#include "ops/dense/relay_product.cuh"
#include "ops/dense/relay_weights.cuh"
#include "ops/dense/staged_sums.cuh"

namespace jax_ops::dense {

// The correlation's teams come first, then the product's, and then one whose first thread fetches.
template <int N, bool kLast>
struct Relay {
  static constexpr bool kNeedsHopper = true;
  using ProductTeam = RelayProductTeam<N, kLast>;
  using CorrelationTeam = RelayCorrelationTeam<N, kLast>;
  static constexpr int kWorkers = kRelayTeams * kTeamThreads;
  static constexpr int kThreads = kWorkers + kTeamThreads, kMinBlocks = 1;
  // Threads begin with 128.
  static constexpr int kFetcherRegisters = 32, kWorkerRegisters = 160;

  RelayPlan plan;
  device::BoxMap x_map, input_map;

  static JAX_OPS_DEVICE void sync_workers() { device::sync_some(kRelayTeams + 1, kWorkers); }

  // The sums take the place of all else between two of these. One barrier is enough, but racecheck
  // 2025.3.1 then reports hazards across it, since teams have had barriers of their own.
  static JAX_OPS_DEVICE void sync_all() {
    device::sync_some(kRelayTeams + 2, kThreads);
    device::sync_some(kRelayTeams + 2, kThreads);
  }

  JAX_OPS_DEVICE void fetch(const RelayBlock& block) const {
    const Product& p = plan.product;
    RelayRing ring(plan, 0);
    JAX_OPS_ROLLED
    for (int turn = 0; turn < block.tiles; ++turn) {
      const RelayTile tile(plan, block, turn);
      JAX_OPS_ROLLED
      for (int channel = 0; channel < int(p.channels); channel += plan.height) {
        JAX_OPS_ROLLED
        for (int tap = 0; tap < int(p.taps); tap += plan.stage_taps, ring.advance()) {
          ring.await_empty();
          ring.full().expect(plan.lines * plan.pitch * sizeof(float));
          locate_box<kLast>(
              plan, block, p.x, tile.row, channel, tile.position(p, tap),
              [&](auto... corner) { ring.full().copy_box(ring.stage(), x_map, corner...); });
        }
      }
    }
  }

  JAX_OPS_DEVICE void finish(const RelayBlock& block) const {
    const Product& p = plan.product;
    store_gradients(plan.sums, block.part, (block.group * p.sets + block.set) * p.channels,
                    p.channels, p.outs * p.taps, shared_at<float>(0), plan.sums_pitch,
                    {device::thread_index(), kWorkers});
  }

  JAX_OPS_DEVICE void operator()() const {
    const int me = device::thread_index(), team = device::from_lane(me / kTeamThreads, 0);
    const RelayBlock block(plan);
    RelayRing::prepare(plan, me);
    device::sync_block();
    if (team == kRelayTeams) {
      device::give_registers<kFetcherRegisters>();
      if (me == kWorkers) fetch(block);
      if (plan.correlates) sync_all(), sync_all();
      return;
    }
    device::take_registers<kWorkerRegisters>();
    if (plan.correlates && team < kRelayCorrelationTeams)
      CorrelationTeam::fetch_input(plan, block, input_map, 0);
    stage_parameters<N, typename ProductTeam::Reader>(plan, block);
    sync_workers();
    if (const int rank = team - (kRelayTeams - plan.teams); rank >= 0) {
      ProductTeam{plan, block, rank}.work();
      if (!plan.correlates) return;
      sync_all();
    } else {
      CorrelationTeam correlation{plan, block, input_map, team};
      correlation.work();
      sync_all();
      correlation.stage_gradients();
    }
    sync_all();
    finish(block);
  }
};

}  // namespace jax_ops::dense
