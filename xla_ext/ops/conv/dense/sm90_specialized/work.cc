#include "ops/conv/dense/sm90_specialized/plan.h"
#include "ops/conv/rates.h"

namespace jax_ops::dense::sm90_specialized {
namespace {

// Cycles of a multiprocessor's schedulers, shared memory, tensor cores and path to L2, and those
// that a producer's warp and a consumer's warp take by themselves.
struct Load {
  double issue, shared, tensor, traffic, producer, consumer;

  Load operator+(Load o) const {
    return {issue + o.issue,     shared + o.shared,     tensor + o.tensor,
            traffic + o.traffic, producer + o.producer, consumer + o.consumer};
  }
  Load operator*(double n) const {
    return {issue * n, shared * n, tensor * n, traffic * n, producer * n, consumer * n};
  }

  // A multiprocessor takes it `all` times, a block `own` times, and DRAM takes `memory` cycles.
  Work after(double serial, double all, double own, double memory) const {
    return {serial,
            {all * issue, all * shared, all * tensor, all * traffic, own * producer, own * consumer,
             memory}};
  }
};

int producers_of(const Plan& plan) {
  return plan.grid.threads / kWarpgroupThreads - plan.consumers;
}

// A stage's load, and the wait for the first stage.
std::pair<Load, double> loading(const Rates::Producer& k, const Plan& plan, double windows) {
  const SlotPlan& slots = plan.x;
  const double crossings = (slots.batch > 1) * windows / slots.count.divisor();
  const auto& way = slots.piece_bytes == kVectorBytes ? k.vectors
                    : slots.piece_bytes               ? k.words
                    : slots.channels_last             ? k.halves
                    : slots.in_runs                   ? k.runs
                                                      : k.channels_first;
  const double blocks = (windows + slots.halo * (1 + crossings)) * slots.phases.divisor() / kWarp +
                        0.5 * (slots.halo > 0);
  const double runs = std::ceil(blocks / run_blocks(plan.type == Type::kF32 ? 4 : 2)) + crossings;
  const double tasks =
      slots.in_runs ? runs * slots.strips.divisor() : blocks * slots.batches.divisor();
  const double strips = blocks * slots.strips.divisor(), warps = 4 * producers_of(plan);
  const double issue = tasks * way.task + strips * way.strip, waits = !slots.piece_bytes;
  const int run = slots.channels_last ? least(slots.strips.divisor() * kVectorBytes, 128) : 128;
  // With fewer taps than phases, a channel's positions are read with gaps between them.
  const double gaps =
      !slots.channels_last * (least(1.0 * slots.stride / slots.phases.divisor(), 8.0) - 1);
  return {{.issue = issue,
           .shared = strips * way.shared,
           .traffic = strips * 16 * (k.traffic + k.narrow_traffic / run + k.gap * gaps),
           .producer = (issue * k.instruction + tasks * waits * k.wait) / warps},
          std::ceil(tasks / warps) * (issue / tasks * k.first_instruction + waits * k.first_wait)};
}

Load multiplying(const Rates::Consumer& k, const Plan& plan, int steps) {
  const TileShape shape = kTileShapes[plan.shape];
  const int rest = steps % shape.batch();
  const double tiles = steps * shape.tiles,
               batches = steps / shape.batch() + (rest > 0) +
                         (shape.is_wide() ? rest > 4 && rest % 2 : rest > 3);
  return {.issue = plan.consumers * (k.issue + tiles * k.tile_issue) +
                   producers_of(plan) * k.producer_issue,
          .shared = plan.consumers * tiles * (shape.columns / 4 + 16) * k.shared,
          .tensor = plan.consumers * tiles * shape.columns / 2 * k.tensor,
          .producer = k.producer,
          .consumer = k.stage + batches * k.batch + tiles * (k.tile + shape.columns * k.column)};
}

double elements_of(const SlotPlan& slots) {
  return 1.0 * slots.batch * slots.length * slots.channels;
}

}  // namespace

Work FpropFamily::work(const Problem& problem, const Plan& plan, const Rates& k) {
  const TileShape shape = kTileShapes[plan.shape];
  const StorePlan& out = plan.stores;
  const ColumnKind* kinds = plan.weights.kinds;
  const int size = plan.type == Type::kF32 ? 4 : 2, consumers = plan.consumers,
            cluster = plan.grid.cluster;
  const double rows = least(plan.rows(), plan.windows), shorter = kinds[1].end - kinds[1].first,
               all_columns = kinds[0].end + shorter;

  const int steps = std::ceil((plan.all_taps - shorter / all_columns) / plan.tap_tiles.divisor() *
                              plan.x.strips.divisor() / 2);
  const auto [loads, first_load] = loading(k.producer, plan, rows);
  const Load products = multiplying(k.consumer, plan, steps);
  const double streamed = !plan.resident * steps * kStepBytes * shape.columns;
  const int rounded = (size == 4) * consumers * steps * shape.tiles;
  const bool starves = plan.depth == 2 && (!plan.resident || plan.x.piece_bytes);
  const Load stage = loads + products +
                     Load{.issue = rounded * k.rounding,
                          .shared = streamed * k.streamed_shared,
                          .tensor = rounded * shape.columns * k.tf32_column,
                          .traffic = streamed * k.streamed_traffic,
                          .consumer = starves * k.starving};

  const double columns = all_columns / plan.column_tiles.divisor(), bytes = rows * columns * size;
  const double stores = columns * shape.tiles * 16 * size / out.bytes / kWarp,
               is_staged = !out.adjacent;
  const int sources = problem.fprop.sources.count();
  const double issue =
      k.item + shape.columns * shape.tiles * (k.sum + k.epilogue.of(problem.fprop)) +
      is_staged * std::ceil(columns / kChunkColumns) * (k.chunk + k.source_chunk * bool(sources)) +
      bool(sources) * columns *
          (is_staged ? k.source_square * shape.tiles / 16 : k.source_line * size) +
      stores * (out.out_stride == 1 || out.adjacent ? k.store : k.strided_store);
  const int first = !out.channels_last,
            short_runs = (out.bytes < kVectorBytes) + first * (shape.tiles == 1);
  const Load end{
      .issue = consumers * issue + producers_of(plan) * k.producer_item,
      .shared = is_staged * 4 * consumers * stores * k.staged_store + bytes * k.stored_shared,
      .traffic = bytes * (k.stored_traffic * (1 + first * (shorter > 0)) +
                          short_runs * k.short_run + sources * k.source_byte),
      .consumer = issue * k.store_instruction};

  const double blocks = ceil_div(plan.grid.blocks, problem.gpu.multiprocessors),
               vectors = plan.split_stages * plan.weights.bytes / kVectorBytes;
  const double weights =
      plan.packed_bytes
          ? k.packing + plan.packed_bytes * k.packed_byte +
                blocks * (plan.resident * vectors * k.resident_vector +
                          plan.weights.bytes * k.first_weight) +
                first_load
          : std::ceil(vectors / (3 * consumers * kWarpgroupThreads)) * k.gather_round +
                blocks * vectors * k.gathered_vector * std::sqrt(2.0 / size) +
                first_load * k.gathered_wait;
  const double sharing =
      cluster > 1 ? k.cluster + shape.columns * shape.tiles *
                                    (consumers * k.cluster_sum + cluster * k.cluster_block)
                  : 0;
  const double matrices = plan.items / (plan.window_tiles.divisor() * plan.column_tiles.divisor());
  // The tiles of long and of short phases write parts of the same sectors.
  const double written = k.written + k.scattered * first * (shorter > 0) * (out.out_stride - 1);
  const double memory = matrices *
                        (elements_of(plan.x) + written * plan.windows * all_columns *
                                                   (1 + bool(problem.fprop.preactivation))) *
                        size * k.byte / problem.gpu.multiprocessors;
  const double all = cluster > 1
                         ? ceil_div(plan.grid.blocks, clustered(problem.gpu, device::kMaxCluster))
                         : ceil_div(plan.items, problem.gpu.multiprocessors);
  const double serial = k.launch + weights + blocks * consumers * k.start +
                        (products.consumer + end.consumer) * k.last_stage + sharing;
  return (stage * plan.split_stages + end)
      .after(serial, all, ceil_div(plan.items, plan.clusters), memory);
}

Work WgradFamily::work(const Problem& problem, const Plan& plan, const Rates& rates) {
  const Rates::Wgrad& k = rates.wgrad;
  const Wgrad& c = problem.wgrad;
  const auto& order = c.x.channels_last() ? k.last : k.first;
  const int columns = kWgradShapes[plan.shape].columns,
            multiprocessors = problem.gpu.multiprocessors;
  const double waves = ceil_div(plan.grid.blocks, multiprocessors),
               stages = waves * ceil_div(plan.items, plan.splits),
               steps = stages * ceil_div(c.count, kStepWindows) / plan.window_tiles.divisor();
  const double busy = least<int64_t>(plan.consumers, ceil_div(plan.units, 4));
  // Shared memory moves 128 bytes in a cycle. The strips cost it a read and a write.
  const double shared = steps * (busy * (columns / 2 + 32) + columns / 2) +
                        stages * plan.stage_bytes / device::kPanelLineBytes;
  const double lines = c.x.channels_last() ? plan.stage_bytes / plan.x.pitch
                                           : kQuad * (plan.x.lines + plan.dy.lines);
  const double bytes = 4.0 * c.instances * c.groups * c.batch *
                       (c.x.length * c.channels + c.count * c.outs) / multiprocessors;
  const double finishing =
      plan.splits > 1 ? k.finish + k.finish_sum * plan.splits * c.sums.of[0].count : 0;
  return {k.launch + waves * (k.start + k.store * busy * 2 * kTileRows * columns) + finishing,
          {steps * busy * columns * k.tensor + stages * k.stage,
           shared * order.shared + steps * busy * 32 * (plan.conflicts - 1) * order.conflict,
           steps * k.turn, stages * (plan.stage_bytes * order.traffic + lines * order.line),
           bytes * k.byte},
          4};
}

}  // namespace jax_ops::dense::sm90_specialized
