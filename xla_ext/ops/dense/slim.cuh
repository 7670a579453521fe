#pragma once

#include "ops/dense/slim_copies.cuh"
#include "ops/dense/slim_correlation.cuh"
#include "ops/dense/slim_product.cuh"
#include "ops/dense/slim_turn.cuh"
#include "ops/dense/slim_weights.cuh"
#include "ops/dense/staged_sums.cuh"

namespace jax_ops::dense {

// A block passes one barrier for each tile. After that of tile t, one team fetches t + depth and
// stores t - 1, two turn t + 1, and the others multiply t. A warp issues an instruction only every
// ten cycles or so, which is why each has one role, and tables spare it what arithmetic they can.
template <typename T>
struct Slim {
  static constexpr int kThreads = kSlimThreads, kMinBlocks = 1;
  static constexpr int kFirstCopier = kSlimTurners / kWarp, kFirstMultiplier = kFirstCopier + 4;
  // Threads begin with 72.
  static constexpr int kMoverRegisters = 40, kProductRegisters = 80, kCorrelationRegisters = 112;

  SlimPlan plan;
  device::BoxMap input_maps[2], result_maps[2];

  static JAX_OPS_DEVICE void sync() { device::sync_some(0, kThreads); }

  JAX_OPS_DEVICE device::Arrivals& arrivals(int buffer) const {
    return shared_at<device::Arrivals>(plan.arrivals_offset)[buffer];
  }

  template <typename Visit>
  JAX_OPS_DEVICE void each_input(Visit visit) const {
    visit(0);
    if (plan.correlates) visit(1);
  }

  // A warp starts its copies one by one, so `count` warps from `first` on share them.
  template <typename Copy>
  static JAX_OPS_DEVICE void share(int warp, int first, int count, Copy copy) {
    const int rank = (warp - first) & 3;
    if (rank < count) copy(Team{rank + own_lane() * count, kWarp * count});
  }

  JAX_OPS_DEVICE void fetch(int turn, int buffer, int warp) const {
    const SlimRecord& tile = SlimRecord::of(plan, turn);
    each_input([&](int i) {
      const SlimInput& input = plan.inputs[i];
      share(warp, input.first_copier, input.copiers, [&](Team team) {
        input.boxes ? fetch_boxes(plan, input, input_maps[i], tile, buffer, arrivals(buffer), team)
                    : fetch_lines(input, tile.inputs[i], buffer, arrivals(buffer), team);
      });
    });
    device::sync_warp();
    if (own_lane() == 0) arrivals(buffer).arrive();
  }

  // Calls visit(the buffer of each result, its index, its array).
  template <typename Visit>
  JAX_OPS_DEVICE void each_result(int turn, Visit visit) const {
    const SlimProduct& p = plan.product;
    JAX_OPS_ROLLED
    for (int i = 0; i < p.results; ++i)
      visit(2 * i + (turn & 1), i, i ? p.before : p.result.signal.data);
  }

  JAX_OPS_DEVICE void store(int turn, int warp) const {
    const Spans& spans = plan.product.result;
    const SlimRecord& tile = SlimRecord::of(plan, turn);
    share(warp, spans.first_copier, spans.copiers, [&](Team team) {
      each_result(turn, [&](int buffer, int i, void* array) {
        spans.boxes ? store_boxes(plan, spans, result_maps[i], tile, buffer, team)
                    : store_lines(spans, tile, buffer, array, team);
      });
    });
    if (spans.aligned) return;
    each_result(turn, [&](int buffer, int, void* array) {
      store_ends(spans, tile, buffer, array, {own_thread() - kSlimTurners, kTeamThreads});
    });
  }

  JAX_OPS_DEVICE void copy(int warp, int count) const {
    constexpr int kBatch = SlimRecord::kBatch;
    JAX_OPS_ROLLED
    for (int turn = -plan.depth, buffer = 0; turn <= count; ++turn) {
      if (turn >= 0) sync();
      if (turn + plan.depth < count) fetch(turn + plan.depth, buffer, warp);
      if (++buffer == plan.depth) buffer = 0;
      if (turn <= 0) continue;
      store(turn - 1, warp);
      if (warp == 3 && (turn & (kBatch - 1)) == 1) {
        const int ahead = turn - 1 + kBatch + own_lane();
        if (own_lane() < kBatch && ahead < count) SlimRecord::write(plan, ahead);
      }
      device::await_stores();
    }
    finish();
  }

  JAX_OPS_DEVICE void turn_tiles(int count) const {
    // The second input's tasks begin with the last warp.
    const auto turner = [](int input) { return own_thread() ^ input * (kSlimTurners - kWarp); };
    each_input([&](int i) { write_turns(plan.inputs[i], turner(i)); });
    JAX_OPS_ROLLED
    for (int turn = 0, buffer = 0, parity = 0; turn < count; ++turn) {
      const SlimRecord& tile = SlimRecord::of(plan, turn);
      if (plan.correlates && needs_masks(plan, tile, turn))
        write_masks(plan, tile, turn, turner(1));
      arrivals(buffer).await(parity);
      each_input([&](int i) {
        turn_spans(plan.inputs[i], tile, skew_of(tile.inputs[i]), buffer, turn, turner(i));
      });
      if (++buffer == plan.depth) buffer = 0, parity ^= 1;
      device::fence_engines();
      sync();
    }
    sync();
    finish();
  }

  template <int N, bool kMatrices>
  JAX_OPS_DEVICE void multiply(int team, int count) const {
    JAX_OPS_ROLLED
    for (int turn = 0; turn < count; ++turn) {
      sync();
      SlimProductTeam<T, N>{plan}.template work<kMatrices>(turn, team);
      device::fence_engines();
    }
    sync();
  }

  template <int N>
  JAX_OPS_DEVICE void correlate(int warp, int count) const {
    SlimCorrelationTeam<T, N> team{plan, warp};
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

  JAX_OPS_DEVICE void operator()() const {
    if constexpr (device::kBuildsHopper) {
      const int me = device::thread_index(), warp = device::from_lane(me / kWarp, 0);
      const int count = (plan.items - 1 - SlimBlock(plan).part) / unsigned(plan.parts) + 1;
      if (me < plan.depth) arrivals(me).prepare(kFirstMultiplier - kFirstCopier);
      if (me < least(SlimRecord::kBatch, count)) SlimRecord::write(plan, me);
      device::fence_engines();
      device::sync_block();
      if (warp < kFirstMultiplier) {
        device::give_registers<kMoverRegisters>();
        return warp < kFirstCopier ? turn_tiles(count) : copy(warp - kFirstCopier, count);
      }
      stage_parameters<T>(plan,
                          {me - kFirstMultiplier * kWarp, kThreads - kFirstMultiplier * kWarp});
      const int first = kFirstMultiplier + 4 * plan.product.teams;
      if (warp < first) {
        device::take_registers<kProductRegisters>();
        write_places(plan, warp - kFirstMultiplier);
        visit_columns(plan.product.columns, [&]<typename N>(N) {
          const int team = (warp - kFirstMultiplier) / 4;
          plan.product.has_matrices ? multiply<N::value, true>(team, count)
                                    : multiply<N::value, false>(team, count);
        });
        finish();
      } else {
        device::take_registers<kCorrelationRegisters>();
        visit_columns(plan.correlation.columns,
                      [&]<typename N>(N) { correlate<N::value>(warp - first, count); });
        finish();
      }
    }
  }
};

}  // namespace jax_ops::dense
