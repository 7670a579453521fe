#pragma once

#include "ops/conv/dense/common/staged_sums.cuh"
#include "ops/conv/dense/sm90_resident_16bit/copies.cuh"
#include "ops/conv/dense/sm90_resident_16bit/fprop.cuh"
#include "ops/conv/dense/sm90_resident_16bit/transpose.cuh"
#include "ops/conv/dense/sm90_resident_16bit/weights.cuh"
#include "ops/conv/dense/sm90_resident_16bit/wgrad.cuh"

namespace jax_ops::dense::sm90_resident_16bit {

// A block passes one barrier for each tile. After that of tile t, some warps fetch t + depth,
// transpose t + 1 or store t - 1, and the warpgroups multiply t. A warp issues an instruction only
// every ten cycles or so, which is why each has one role for one array, and tables spare it what
// arithmetic they can.
template <typename T, bool kFused>
struct Kernel {
  static constexpr bool kNeedsHopper = true;
  static constexpr int kThreads = kBlockThreads, kMinBlocks = 1;
  // Threads begin with 72.
  static constexpr int kProducerRegisters = 40, kFpropRegisters = 80, kWgradRegisters = 112;

  Plan plan;
  device::TensorMap input_maps[2], result_maps[2], source_maps[2], preactivation_map;

  static JAX_OPS_DEVICE void sync() { device::sync_some(0, kThreads); }

  // A warp starts its copies one by one, so the lanes of a crew's warps take them in turn.
  static JAX_OPS_DEVICE Team team_of(const Crew& crew, int warp) {
    const int count = crew.count.divisor();
    return {warp - crew.first + own_lane() * count, kWarp * count};
  }

  JAX_OPS_DEVICE void write_records(int turn, int count) const {
    constexpr int kBatch = Record::kBatch;
    const int ahead = turn - 1 + kBatch + own_lane();
    if ((turn & (kBatch - 1)) == 1 && own_lane() < kBatch && ahead < count)
      Record::write(plan, ahead);
  }

  template <bool kBoxes>
  JAX_OPS_DEVICE void fetch(int which, int warp, int count) const {
    const Input& input = plan.inputs[which];
    const Team team = team_of(input.copiers, warp);
    const bool pulls_back = kFused && !which && plan.pullback;
    JAX_OPS_ROLLED
    for (int turn = 0, buffer = 0; turn <= count + plan.depth; ++turn) {
      if (turn >= plan.depth) sync();
      if (turn >= count) continue;
      const Record& tile = Record::of(plan, turn);
      device::Mbarrier& own = mbarrier(plan, which, buffer);
      if constexpr (kBoxes) fetch_boxes(plan, input, input_maps[which], tile, buffer, own, team);
      if constexpr (!kBoxes) fetch_lines(input, tile.inputs[which].origin, buffer, own, team);
      if (pulls_back)
        fetch_boxes(plan, input, preactivation_map, tile, plan.depth + buffer, own, team);
      own.arrive();
      if (++buffer == plan.depth) buffer = 0;
    }
  }

  // They come late, once the tile before the last has left. A prefetch costs more than the wait.
  JAX_OPS_DEVICE void fetch_sources(int turn, Team team) const {
    device::Mbarrier& own = mbarrier(plan, kSources, turn & 1);
    JAX_OPS_ROLLED
    for (int i = !plan.sources.residual; i <= !!plan.sources.factors; ++i)
      fetch_boxes(plan, plan.fprop.result, source_maps[i], Record::of(plan, turn),
                  2 * i + (turn & 1), own, team);
    own.arrive();
  }

  // These warps also write the records of tiles to come.
  template <bool kBoxes>
  JAX_OPS_DEVICE void store(int warp, int count) const {
    const FpropPlan& p = plan.fprop;
    const Team team = team_of(p.result.copiers, warp);
    JAX_OPS_ROLLED
    for (int turn = -1; turn <= count; ++turn) {
      if (turn >= 0) sync();
      JAX_OPS_ROLLED
      for (int i = 0; turn > 0 && i < p.results; ++i) {
        const Record& tile = Record::of(plan, turn - 1);
        const int buffer = 2 * i + (~turn & 1);
        if constexpr (kBoxes) store_boxes(plan, p.result, result_maps[i], tile, buffer, team);
        if constexpr (!kBoxes)
          store_lines(p.result, tile, buffer, i ? p.preactivation : p.result.signal.data, team);
      }
      if (warp == kProducerWarps - 1) write_records(turn, count);
      device::await_stores();
      if (kFused && plan.sources && turn + 1 < count) fetch_sources(turn + 1, team);
    }
  }

  template <Reading kReading, bool kPullsBack = false>
  JAX_OPS_DEVICE void transpose_tiles(int which, int rank, int count) const {
    if constexpr (kFused && !kPullsBack) {
      if (!which && plan.pullback) return transpose_tiles<kReading, true>(which, rank, count);
    }
    const auto prologue =
        Activation::Kind(kFused && which == plan.has_wgrad ? held(plan.prologue.kind) : 0);
    Transposer<T, kReading, kFused, kPullsBack> transposer{plan, plan.inputs[which], rank, prologue,
                                                           float(plan.prologue.slope)};
    transposer.prepare();
    JAX_OPS_ROLLED
    for (int turn = 0, buffer = 0, parity = 0; turn < count; ++turn) {
      mbarrier(plan, which, buffer).await(parity);
      transposer.work(Record::of(plan, turn).inputs[which], buffer, turn);
      if (++buffer == plan.depth) buffer = 0, parity ^= 1;
      device::fence_proxy_async();
      sync();
    }
    sync();
  }

  // The crews follow each other: each input's copiers and transposers, and then those that store.
  JAX_OPS_DEVICE void move(int warp, int count) const {
    const Spans& result = plan.fprop.result;
    if (warp >= result.copiers.first)
      return kFused || result.boxes ? store<true>(warp, count) : store<false>(warp, count);
    const int which = plan.has_wgrad && warp >= plan.inputs[1].copiers.first;
    const Input& input = plan.inputs[which];
    const int rank = warp - input.transposers.first;
    if (rank < 0)
      return kFused || input.boxes ? fetch<true>(which, warp, count)
                                   : fetch<false>(which, warp, count);
    if (input.reading == Reading::kMatrices)
      return transpose_tiles<Reading::kMatrices>(which, rank, count);
    if (kFused || input.reading == Reading::kVectors)
      return transpose_tiles<Reading::kVectors>(which, rank, count);
    if (input.reading == Reading::kElements)
      return transpose_tiles<Reading::kElements>(which, rank, count);
    transpose_tiles<Reading::kWords>(which, rank, count);
  }

  template <int N, bool kMatrices>
  JAX_OPS_DEVICE void multiply(int warpgroup, int count) const {
    FpropWarpgroup<T, N, kFused> fprop{plan};
    if (!kMatrices) fprop.prepare();
    JAX_OPS_ROLLED
    for (int turn = 0; turn < count; ++turn) {
      sync();
      fprop.template work<kMatrices>(turn, warpgroup);
      device::fence_proxy_async();
    }
    sync();
  }

  template <int N, bool kShares>
  JAX_OPS_DEVICE void correlate(int warp, int count) const {
    WgradWarpgroup<T, N, kShares> warpgroup{plan, warp};
    warpgroup.prepare();
    JAX_OPS_ROLLED
    for (int turn = 0; turn < count; ++turn) {
      sync();
      warpgroup.work(turn);
    }
    sync();
    warpgroup.stage_gradients();
  }

  JAX_OPS_DEVICE void finish() const {
    if (!plan.has_wgrad) return;
    sync();
    const WgradPlan& c = plan.wgrad;
    const Block block(plan);
    const int outs = plan.groups * c.outs;
    store_gradients(
        c.sums, block.split,
        (block.instance * plan.group_tiles.divisor() + block.group_tile) * int64_t{outs}, outs,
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
    if (me < Record::kBatch) Record::write(plan, me);
    if (0 < warp && warp <= 2 * kHalf) {
      const int which = warp > kHalf;
      write_moves(plan.inputs[which], {me - (1 + which * kHalf) * kWarp, kHalf * kWarp});
    }
    if (const int i = kThreads - 1 - me; i < 2 * kMaxDepth + 2 * kFused) {
      const Spans& spans = i < 2 * kMaxDepth ? plan.inputs[i / kMaxDepth] : plan.fprop.result;
      mbarrier(plan, 0, i).prepare(spans.copiers.count.divisor() * kWarp);
    }
  }

  JAX_OPS_DEVICE void operator()() const {
    const int me = device::thread_index(), warp = device::from_lane(me / kWarp, 0);
    const int count = (plan.items - 1 - Block(plan).split) / unsigned(plan.splits) + 1;
    prepare(me, warp);
    device::fence_proxy_async();
    device::sync_block();
    if (warp < kProducerWarps) {
      device::give_registers<kProducerRegisters>();
      move(warp, count);
      return finish();
    }
    stage_parameters<T>(plan, {me - kProducerWarps * kWarp, kThreads - kProducerWarps * kWarp});
    const int first = kProducerWarps + 4 * plan.fprop.warpgroups;
    if (warp < first) {
      device::take_registers<kFpropRegisters>();
      write_places(plan, warp - kProducerWarps);
      visit_columns(plan.fprop.columns, [&]<typename N>(N) {
        const int warpgroup = (warp - kProducerWarps) / 4;
        kFused || plan.fprop.has_matrices ? multiply<N::value, true>(warpgroup, count)
                                          : multiply<N::value, false>(warpgroup, count);
      });
      finish();
    } else {
      device::take_registers<kWgradRegisters>();
      visit_columns(plan.wgrad.columns, [&]<typename N>(N) {
        plan.wgrad.shares ? correlate<N::value, true>(warp - first, count)
                          : correlate<N::value, false>(warp - first, count);
      });
      finish();
    }
  }
};

}  // namespace jax_ops::dense::sm90_resident_16bit
