// Estimates the clock cycles of a plan on an H100, so that the planners can pick the fastest.
// docs/architecture.md says how the constants were found.
#include <cmath>

#include "ops/dense/sizing.h"

namespace jax_ops::dense {
namespace {

// Cycles in which a block keeps its multiprocessor busy, and further ones in which it only waits.
struct Load {
  double busy = 0, idle = 0;

  Load operator+(Load other) const { return {busy + other.busy, idle + other.idle}; }
  Load operator*(double times) const { return {busy * times, idle * times}; }
};

// No asynchronous copy takes two bytes, so the threads wait for them.
constexpr double kWaitForHalves = 1100;

// The best of many estimates tends to be a low one. These put those for TF32 and for 16 bits on a
// level with the ring kernels'.
constexpr double kScale[] = {1.02, 1.08};

int teams_of(const BlockPlan& plan) { return plan.grid.threads / kTeamThreads; }

double warp_pieces(const CopyPlan& copy) {
  return 1.0 * copy.lines * copy.pieces.divisor() / kWarp;
}

// `boxed` lines, or else pieces. Those that are `single` are elements, located one by one.
Load copying(const BlockPlan& plan, const CopyPlan& copy, int times, int boxed, bool single) {
  if (boxed) return {1.0 * times * boxed};
  const bool halves = copy.piece_bytes == 2;
  const double each = single ? 12 : halves ? 22 : 5.4;
  return {270.0 * teams_of(plan) + times * warp_pieces(copy) * each, halves * kWaitForHalves};
}

// Brings in one stage of x, and multiplies `rows` of it for `steps`.
Load stage_of(const BlockPlan& plan, double steps, int64_t rows, bool matrices, bool single) {
  const InputPlan& input = plan.input;
  const TeamShape shape = kShapes[plan.shape];
  const double own_steps = std::ceil(steps / (1 << plan.split_bits));
  const int64_t teams =
      least<int64_t>(teams_of(plan), ceil_div(rows, kTileRows * shape.tiles) << plan.split_bits);
  const int conflicts = std::gcd(most(input.window_bytes / kVectorBytes, 1), 8) - 1;
  const double tile = 11 + (matrices ? 10.0 * conflicts : 7.6) + 0.24 * shape.columns;
  return Load{own_steps * teams * shape.tiles * tile + 19.0 * input.turned * input.turns +
                  8.3 / 1024 * input.segments * input.segment_bytes,
              41 * own_steps} +
         copying(plan, input.copy, input.segments, input.boxes.count ? input.copy.lines : 0,
                 single);
}

// A multiprocessor takes `shared` such loads, a block `own` in a row, and the signals pass through
// memory. The three overlap, but not wholly.
double overlapped(const Windows& w, const BlockPlan& plan, int64_t results, Load load,
                  double shared, double own) {
  const double bytes =
      1.0 * w.groups * w.batch * w.sets * (w.x.length * w.channels + results) * w.element_bytes;
  return std::hypot(shared * load.busy, own * (2.2 * load.busy / teams_of(plan) + load.idle),
                    bytes / kNominalMultiprocessors / 32);
}

Load storing(const Product& p, const ProductPlan& plan) {
  const TeamShape shape = kShapes[plan.shape];
  const bool last = p.y.channels_last();
  const double columns = 1.0 * p.outs * p.phases / plan.column_tiles.divisor(),
               rows = least<int64_t>(plan.rows, p.count);
  const int64_t chunks =
      ceil_div(least<int64_t>(shape.columns, p.outs * p.phases), 1 << plan.chunk_bits);
  const int slow = plan.split_bits || !(last || plan.plain_results) ? 1 << plan.split_bits : 0;
  return {teams_of(plan) * (76 + 190 * chunks + 6.5 * shape.tiles * shape.columns) +
          columns * rows / (plan.vector_results ? 4 : 1) / kWarp * (2.4 + 2.3 * slow) +
          (last ? rows : columns) * (plan.vector_results ? 1.9 : 5)};
}

}  // namespace

double cycles_of(const Product& p, const ProductPlan& plan) {
  const TeamShape shape = kShapes[plan.shape];
  const int teams = teams_of(plan), parts = plan.parts.divisor();
  const double taps =
      plan.unfolded ? 1 : (p.taps - 1.0 * p.short_phases / p.phases) / plan.tap_tiles.divisor();
  Load stage =
      stage_of(plan, taps * plan.steps_of_tap.divisor(), p.count,
               plan.input.channels_last || plan.input.turned, plan.unfolded && !plan.overlaid) +
      Load{180.0 * teams};
  if (!plan.packed_bytes) {
    stage = stage + Load{170 * teams + 13 * warp_pieces(plan.weights),
                         (plan.weights.piece_bytes == 2) * kWaitForHalves};
  }
  const double packing = plan.packed_bytes ? 5900 + 2.2 / 1024 * plan.packed_bytes : 0,
               gathering = parts > 1 ? 2300 + 5.2 * parts * teams * shape.tiles * shape.columns : 0;
  const int64_t items = int64_t{plan.items} * parts;
  return kScale[p.element_bytes == 2] *
         (3200 + packing + gathering +
          overlapped(p, plan, p.count * p.outs * p.phases,
                     stage * plan.part_stages + storing(p, plan),
                     ceil_div(items, kNominalMultiprocessors), ceil_div(items, plan.grid.blocks)));
}

double cycles_of(const Correlation& c, const CorrelationPlan& plan, int resident_blocks) {
  const InputPlan& input = plan.input;
  const int teams = teams_of(plan), rows = input.channels * input.taps;
  const Load stage =
      stage_of(plan, 1.0 * input.windows * c.element_bytes / kStepBytes, rows,
               c.element_bytes == 2 && (input.channels_last || input.turned), false) +
      copying(plan, plan.dy, 1, plan.dy_boxes.count * plan.dy.lines, false) +
      Load{330.0 * teams + 1.1 / 1024 * plan.columns_bytes};
  const double stages = ceil_div(plan.items, plan.parts),
               shared = ceil_div(plan.grid.blocks, kNominalMultiprocessors),
               waves = ceil_div(plan.grid.blocks, kNominalMultiprocessors * resident_blocks);
  const int64_t columns = least<int64_t>(kShapes[plan.shape].columns, c.outs);
  const double stores = ceil_div(rows, kWarp) * columns;
  const double ends = 6.4 * stores * (1 + (1 << plan.split_bits)) / teams +
                      2900 * ceil_div(columns, 1 << plan.chunk_bits) +
                      47.0 / 1024 * (input.segments * input.segment_bytes + plan.columns_bytes);
  const double finishing = plan.parts > 1 ? 3300 + 0.003 * plan.parts * c.sums.of[0].count : 0;
  return kScale[c.element_bytes == 2] *
         (230 + finishing + 5.8 * shared * stores + waves * ends +
          overlapped(c, plan, c.count * c.outs, stage, shared * stages, waves * stages));
}

}  // namespace jax_ops::dense
