// Estimates the clock cycles of a ring kernel's plan on an H100. docs/architecture.md says how the
// constants were found.
#include <cmath>

#include "ops/dense/ring_sizing.h"

namespace jax_ops::dense {
namespace {

// Cycles of a multiprocessor's schedulers, shared memory, tensor cores and path to L2, and those
// that a loader's warp and a team's warp take by themselves.
struct Work {
  double issue, shared, tensor, traffic, loader, team;

  Work operator+(Work o) const {
    return {issue + o.issue,     shared + o.shared, tensor + o.tensor,
            traffic + o.traffic, loader + o.loader, team + o.team};
  }
  Work operator*(double n) const {
    return {issue * n, shared * n, tensor * n, traffic * n, loader * n, team * n};
  }

  // A multiprocessor does it `all` times, a block `own` times, and DRAM takes `memory` cycles. All
  // of that overlaps, but not wholly.
  double cycles(double all, double own, double memory) const {
    double cubes = 0;
    for (const double x :
         {all * issue, all * shared, all * tensor, all * traffic, own * loader, own * team, memory})
      cubes += x * x * x;
    return std::cbrt(cubes);
  }
};

// By the loader's way: vectors, words, 16-bit elements with channels last, and channels first.
struct LoaderCosts {
  double task[4], strip[4], shared[4];
  double traffic, narrow_traffic, instruction, wait, first_instruction, first_wait;
};

struct TeamCosts {
  double issue, tile_issue, loader_issue, shared, tensor, stage, batch, tile, column, loader;
};

int loaders_of(const RingPlan& plan) { return plan.grid.threads / kTeamThreads - plan.teams; }

// A stage's work, and the wait for the first stage.
std::pair<Work, double> loading(const LoaderCosts& k, const RingPlan& plan, const SlotPlan& slots,
                                double windows, double crossings) {
  const int way = slots.piece_bytes == kVectorBytes ? 0
                  : slots.piece_bytes               ? 1
                  : slots.channels_last             ? 2
                                                    : 3;
  const double blocks = (windows + slots.halo * (1 + crossings)) * slots.phases.divisor() / kWarp +
                        0.5 * (slots.halo > 0);
  const double tasks = blocks * slots.batches.divisor(), strips = blocks * slots.strips.divisor(),
               warps = 4 * loaders_of(plan);
  const double issue = tasks * k.task[way] + strips * k.strip[way], waits = !slots.piece_bytes;
  const int run = slots.channels_last ? least(slots.strips.divisor() * kVectorBytes, 128) : 128;
  return {{.issue = issue,
           .shared = strips * k.shared[way],
           .traffic = strips * 16 * (k.traffic + k.narrow_traffic / run),
           .loader = (issue * k.instruction + tasks * waits * k.wait) / warps},
          std::ceil(tasks / warps) * (issue / tasks * k.first_instruction + waits * k.first_wait)};
}

Work multiplying(const TeamCosts& k, const RingPlan& plan, int steps) {
  const RingShape shape = kRingShapes[plan.shape];
  const double tiles = steps * shape.tiles, batches = steps / 6 + (steps % 6 + 2) / 3;
  return {
      .issue = plan.teams * (k.issue + tiles * k.tile_issue) + loaders_of(plan) * k.loader_issue,
      .shared = plan.teams * tiles * (shape.columns / 4 + 16) * k.shared,
      .tensor = plan.teams * tiles * shape.columns / 2 * k.tensor,
      .loader = k.loader,
      .team = k.stage + batches * k.batch + tiles * (k.tile + shape.columns * k.column)};
}

double elements_of(const SlotPlan& slots) {
  return 1.0 * slots.batch * slots.length * slots.channels;
}

}  // namespace

double cycles_of(const RingProductPlan& plan) {
  constexpr LoaderCosts kLoader{
      {31, 29, 25, 11}, {2.1, 5.3, 2.4, 3.4}, {11, 30, 33, 19}, 0.88, 21, 19, 1100, 8.7, 490};
  constexpr TeamCosts kTeam{19, 15, 170, 0.97, 1, 270, 190, 23, 0.29, 110};
  const RingShape shape = kRingShapes[plan.shape];
  const RingStores& out = plan.stores;
  const ColumnKind* kinds = plan.weights.kinds;
  const int size = plan.type == Type::kF32 ? 4 : 2, teams = plan.teams, cluster = plan.grid.cluster;
  const double rows = least(plan.rows(), plan.windows), shorter = kinds[1].end - kinds[1].first,
               all_columns = kinds[0].end + shorter;

  const int steps = std::ceil((plan.all_taps - shorter / all_columns) / plan.tap_tiles.divisor() *
                              plan.x.strips.divisor() / 2);
  const auto [loads, first_load] =
      loading(kLoader, plan, plan.x, rows, (plan.x.batch > 1) * rows / plan.x.count.divisor());
  const Work products = multiplying(kTeam, plan, steps);
  const double streamed = !plan.resident * steps * kStepBytes * shape.columns;
  const int rounded = (size == 4) * teams * steps * shape.tiles;
  const bool starves = plan.depth == 2 && (!plan.resident || plan.x.piece_bytes);
  const Work stage = loads + products +
                     Work{.issue = rounded * 1.9,
                          .shared = streamed * 0.0026,
                          .tensor = rounded * shape.columns * 0.11,
                          .traffic = streamed * 0.019,
                          .team = starves * 160.0};

  const double columns = all_columns / plan.column_tiles.divisor(), bytes = rows * columns * size;
  const double stores = columns * shape.tiles * 16 * size / out.bytes / kWarp,
               is_staged = !out.adjacent;
  const double issue = 46.0 + shape.columns * shape.tiles * 4.4 +
                       is_staged * std::ceil(columns / kChunkColumns) * 270.0 +
                       stores * (out.out_stride == 1 || out.adjacent ? 1.3 : 14.0);
  const int first = !out.channels_last,
            short_runs = (out.bytes < kVectorBytes) + first * (shape.tiles == 1);
  const Work end{.issue = teams * issue + loaders_of(plan) * 150.0,
                 .shared = is_staged * 4 * teams * stores * 3.5 + bytes * 0.027,
                 .traffic = bytes * (0.06 * (1 + first * (shorter > 0)) + short_runs * 0.027),
                 .team = issue * 2.0};

  const double blocks = ceil_div(plan.grid.blocks, kNominalMultiprocessors),
               vectors = plan.part_stages * plan.weights.bytes / kVectorBytes;
  const double weights =
      plan.packed_bytes
          ? 3000.0 + plan.packed_bytes * 0.001 +
                blocks * (plan.resident * vectors * 0.14 + plan.weights.bytes * 0.0028) + first_load
          : std::ceil(vectors / (3 * teams * kTeamThreads)) * 920.0 +
                blocks * vectors * 1.3 * std::sqrt(2.0 / size) + first_load * 0.05;
  const double sharing =
      cluster > 1 ? 1900.0 + shape.columns * shape.tiles * (teams * 7.2 + cluster * 2.0) : 0;
  const double groups = plan.items / (plan.window_tiles.divisor() * plan.column_tiles.divisor());
  const double memory = groups * (elements_of(plan.x) + 0.13 * plan.windows * all_columns) * size *
                        0.075 / kNominalMultiprocessors;
  const double all = cluster > 1 ? ceil_div(plan.grid.blocks, kClustered)
                                 : ceil_div(plan.items, kNominalMultiprocessors);
  return 4500.0 + weights + blocks * teams * 280.0 + products.team * 0.32 + end.team * 0.32 +
         sharing +
         (stage * plan.part_stages + end).cycles(all, ceil_div(plan.items, plan.clusters), memory);
}

double cycles_of(const RingCorrelationPlan& plan) {
  constexpr LoaderCosts kLoader{
      {31, 29, 67, 30}, {3.5, 11, 2.8, 10}, {19, 12, 29, 20}, 0.63, 11, 13, 640, 8, 210};
  constexpr TeamCosts kTeam{110, 8.1, 170, 0.2, 0.57, 46, 110, 15, 0.62, 720};
  const RingShape shape = kRingShapes[plan.shape];
  const int teams = plan.teams, cluster = plan.grid.cluster, warps = plan.grid.threads / kWarp;
  const int steps = ceil_div(least(plan.stage_windows, plan.windows), 16);
  const auto [x, first_x] =
      loading(kLoader, plan, plan.x, 16 * steps, 16.0 * steps / plan.x.count.divisor());
  const auto [dy, first_dy] = loading(kLoader, plan, plan.dy, 16 * steps, 0);
  const Work products = multiplying(kTeam, plan, steps);
  const Work stage =
      x + dy + products +
      Work{.issue = teams * steps * 25.0,
           .shared = (plan.dy.piece_bytes > 0) * steps * shape.columns / 16 * 30.0,
           .team = steps * ceil_div(shape.columns, 64 * teams) * 34.0 + (plan.depth == 2) * 99.0};

  const int64_t blocks =
      ceil_div(plan.grid.blocks, cluster > 2 ? kClustered : kNominalMultiprocessors);
  const int room = least((kHopperSharedBytes + 1024) / (plan.grid.shared_bytes + 1024),
                         4 * shape.resident() / warps);
  const double waves = ceil_div(blocks, room), own = ceil_div(plan.stages, plan.blocks),
               shares = cluster > 1;
  const int lines = ceil_div(8 * plan.x.strips.divisor() * plan.taps, kWarp);
  const double turns = plan.slice_columns / 8 * ceil_div(lines, warps * cluster),
               stores = lines * ceil_div(least(shape.columns, plan.outs), 8);
  const double ends = 850.0 + first_x * 0.44 + first_dy * 0.19 + products.team * 1.5 +
                      shape.columns * shape.tiles * 2.7 +
                      turns * (54.0 + shares * cluster * 320.0) + shares * 1800.0;
  const double sets = plan.groups.divisor() * plan.sets.divisor(),
               sums = sets * plan.outs * plan.x.channels * plan.all_taps;
  const double memory =
      sets * (elements_of(plan.x) + elements_of(plan.dy)) * 2 * 0.065 / kNominalMultiprocessors;
  return 4200.0 + waves * ends +
         blocks * stores * (58.0 + shares * 23.0 + (plan.taps < plan.all_taps) * 63.0 / cluster) +
         (plan.parts > 1) * (3400.0 + plan.parts * sums * 0.003) +
         stage.cycles(blocks * own, waves * own, memory);
}

}  // namespace jax_ops::dense
