#pragma once

#include "ops/dense/slim_copies.cuh"
#include "ops/dense/slim_correlation.cuh"
#include "ops/dense/slim_product.cuh"
#include "ops/dense/slim_turn.cuh"
#include "ops/dense/slim_weights.cuh"
#include "ops/dense/staged_sums.cuh"

namespace jax_ops::dense {

// A block passes one barrier for each tile. After that of tile t, some warps fetch t + depth, turn
// t + 1 or store t - 1, and the teams multiply t. A warp issues an instruction only every ten
// cycles or so, which is why each has one role for one array, and tables spare it what arithmetic
// they can.
template <typename T>
struct Slim {
  static constexpr bool kNeedsHopper = true;
  static constexpr int kThreads = kSlimThreads, kMinBlocks = 1;
  // Threads begin with 72.
  static constexpr int kMoverRegisters = 40, kProductRegisters = 80, kCorrelationRegisters = 112;

  SlimPlan plan;
  device::BoxMap input_maps[2], result_maps[2];

  static JAX_OPS_DEVICE void sync() { device::sync_some(0, kThreads); }

  JAX_OPS_DEVICE device::Arrivals& arrivals(int which, int buffer) const {
    return shared_at<device::Arrivals>(plan.arrivals_offset)[which * kSlimDepth + buffer];
  }

  // A warp starts its copies one by one, so the lanes of a crew's warps take them in turn.
  static JAX_OPS_DEVICE Team team_of(const SlimCrew& crew, int warp) {
    const int count = crew.count.divisor();
    return {warp - crew.first + own_lane() * count, kWarp * count};
  }

  JAX_OPS_DEVICE void write_records(int turn, int count) const {
    constexpr int kBatch = SlimRecord::kBatch;
    const int ahead = turn - 1 + kBatch + own_lane();
    if ((turn & (kBatch - 1)) == 1 && own_lane() < kBatch && ahead < count)
      SlimRecord::write(plan, ahead);
  }

  template <bool kBoxes>
  JAX_OPS_DEVICE void fetch(int which, int warp, int count) const {
    const SlimInput& input = plan.inputs[which];
    const Team team = team_of(input.copiers, warp);
    JAX_OPS_ROLLED
    for (int turn = 0, buffer = 0; turn <= count + plan.depth; ++turn) {
      if (turn >= plan.depth) sync();
      if (turn >= count) continue;
      const SlimRecord& tile = SlimRecord::of(plan, turn);
      device::Arrivals& own = arrivals(which, buffer);
      if constexpr (kBoxes) fetch_boxes(plan, input, input_maps[which], tile, buffer, own, team);
      if constexpr (!kBoxes) fetch_lines(input, tile.inputs[which].origin, buffer, own, team);
      own.arrive();
      if (++buffer == plan.depth) buffer = 0;
    }
  }

  // These warps also write the records of tiles to come.
  template <bool kBoxes>
  JAX_OPS_DEVICE void store(int warp, int count) const {
    const SlimProduct& p = plan.product;
    const Team team = team_of(p.result.copiers, warp);
    JAX_OPS_ROLLED
    for (int turn = -1; turn <= count; ++turn) {
      if (turn >= 0) sync();
      JAX_OPS_ROLLED
      for (int i = 0; turn > 0 && i < p.results; ++i) {
        const SlimRecord& tile = SlimRecord::of(plan, turn - 1);
        const int buffer = 2 * i + (~turn & 1);
        if constexpr (kBoxes) store_boxes(plan, p.result, result_maps[i], tile, buffer, team);
        if constexpr (!kBoxes)
          store_lines(p.result, tile, buffer, i ? p.before : p.result.signal.data, team);
      }
      if (warp == kSlimMovers - 1) write_records(turn, count);
      device::await_stores();
    }
  }

  template <Reading kReading>
  JAX_OPS_DEVICE void turn_tiles(int which, int rank, int count) const {
    SlimTurner<kReading> turner{plan.inputs[which], rank};
    turner.prepare();
    JAX_OPS_ROLLED
    for (int turn = 0, buffer = 0, parity = 0; turn < count; ++turn) {
      arrivals(which, buffer).await(parity);
      turner.work(SlimRecord::of(plan, turn).inputs[which], buffer, turn);
      if (++buffer == plan.depth) buffer = 0, parity ^= 1;
      device::fence_engines();
      sync();
    }
    sync();
  }

  // The crews follow each other: each input's fetchers and turners, and then those that store.
  JAX_OPS_DEVICE void move(int warp, int count) const {
    const Spans& result = plan.product.result;
    if (warp >= result.copiers.first)
      return result.boxes ? store<true>(warp, count) : store<false>(warp, count);
    const int which = plan.correlates && warp >= plan.inputs[1].copiers.first;
    const SlimInput& input = plan.inputs[which];
    const int rank = warp - input.turners.first;
    if (rank < 0)
      return input.boxes ? fetch<true>(which, warp, count) : fetch<false>(which, warp, count);
    if (input.reading == Reading::kMatrices)
      return turn_tiles<Reading::kMatrices>(which, rank, count);
    if (input.reading == Reading::kVectors)
      return turn_tiles<Reading::kVectors>(which, rank, count);
    if (input.reading == Reading::kElements)
      return turn_tiles<Reading::kElements>(which, rank, count);
    turn_tiles<Reading::kWords>(which, rank, count);
  }

  template <int N, bool kMatrices>
  JAX_OPS_DEVICE void multiply(int team, int count) const {
    SlimProductTeam<T, N> product{plan};
    if (!kMatrices) product.prepare();
    JAX_OPS_ROLLED
    for (int turn = 0; turn < count; ++turn) {
      sync();
      product.template work<kMatrices>(turn, team);
      device::fence_engines();
    }
    sync();
  }

  template <int N, bool kShares>
  JAX_OPS_DEVICE void correlate(int warp, int count) const {
    SlimCorrelationTeam<T, N, kShares> team{plan, warp};
    team.prepare();
    JAX_OPS_ROLLED
    for (int turn = 0; turn < count; ++turn) {
      sync();
      team.work(turn);
    }
    sync();
    team.stage_gradients();
  }

  JAX_OPS_DEVICE void finish() const {
    if (!plan.correlates) return;
    sync();
    const SlimCorrelation& c = plan.correlation;
    const SlimBlock block(plan);
    const int outs = plan.sets * c.outs;
    store_gradients(c.sums, block.part,
                    (block.group * plan.set_tiles.divisor() + block.set_tile) * int64_t{outs}, outs,
                    c.channels * c.taps, shared_at<float>(c.staged_offset), c.staged_pitch,
                    {own_thread(), kThreads});
  }

  template <typename Visit>
  static JAX_OPS_DEVICE void visit_columns(int columns, Visit visit) {
    if (columns == 16) return visit(std::integral_constant<int, 16>{});
    if (columns == 32) return visit(std::integral_constant<int, 32>{});
    if (columns == 48) return visit(std::integral_constant<int, 48>{});
    visit(std::integral_constant<int, 64>{});
  }

  // The first warp writes records, and half of the others the table of each input.
  JAX_OPS_DEVICE void prepare(int me, int warp) const {
    constexpr int kHalf = (kThreads / kWarp - 1) / 2;
    if (me < SlimRecord::kBatch) SlimRecord::write(plan, me);
    if (0 < warp && warp <= 2 * kHalf) {
      const int which = warp > kHalf;
      write_turns(plan.inputs[which], {me - (1 + which * kHalf) * kWarp, kHalf * kWarp});
    }
    if (const int i = kThreads - 1 - me; i < 2 * kSlimDepth)
      arrivals(0, i).prepare(plan.inputs[i / kSlimDepth].copiers.count.divisor() * kWarp);
  }

  JAX_OPS_DEVICE void operator()() const {
    const int me = device::thread_index(), warp = device::from_lane(me / kWarp, 0);
    const int count = (plan.items - 1 - SlimBlock(plan).part) / unsigned(plan.parts) + 1;
    prepare(me, warp);
    device::fence_engines();
    device::sync_block();
    if (warp < kSlimMovers) {
      device::give_registers<kMoverRegisters>();
      move(warp, count);
      return finish();
    }
    stage_parameters<T>(plan, {me - kSlimMovers * kWarp, kThreads - kSlimMovers * kWarp});
    const int first = kSlimMovers + 4 * plan.product.teams;
    if (warp < first) {
      device::take_registers<kProductRegisters>();
      write_places(plan, warp - kSlimMovers);
      visit_columns(plan.product.columns, [&]<typename N>(N) {
        const int team = (warp - kSlimMovers) / 4;
        plan.product.has_matrices ? multiply<N::value, true>(team, count)
                                  : multiply<N::value, false>(team, count);
      });
      finish();
    } else {
      device::take_registers<kCorrelationRegisters>();
      visit_columns(plan.correlation.columns, [&]<typename N>(N) {
        plan.correlation.shares ? correlate<N::value, true>(warp - first, count)
                                : correlate<N::value, false>(warp - first, count);
      });
      finish();
    }
  }
};

}  // namespace jax_ops::dense
