#include "ops/conv/dense/common/sizing.h"
#include "ops/conv/dense/multistage/plan.h"
#include "ops/conv/rates.h"

namespace jax_ops::dense::multistage {
namespace {

// Cycles in which a block keeps its multiprocessor busy, and further ones in which it only waits.
struct Load {
  double busy = 0, idle = 0;

  Load operator+(Load other) const { return {busy + other.busy, idle + other.idle}; }
  Load operator*(double times) const { return {busy * times, idle * times}; }
};

int warpgroups_of(const BlockPlan& plan) { return plan.grid.threads / kWarpgroupThreads; }

double warp_pieces(const CopyPlan& copy) {
  return 1.0 * copy.lines * copy.pieces.divisor() / kWarp;
}

// `boxed` lines, or else pieces. Those that are `single` are elements, located one by one. No
// asynchronous copy takes two bytes, so the threads wait for those.
Load copying(const Rates& k, const BlockPlan& plan, const CopyPlan& copy, int times, int boxed,
             bool single) {
  if (boxed) return {k.box_line * times * boxed};
  const bool halves = copy.piece_bytes == 2;
  const double each = single ? k.single_piece : halves ? k.half_piece : k.piece;
  return {k.copy * warpgroups_of(plan) + times * warp_pieces(copy) * each, halves * k.half_wait};
}

// Brings in one stage of x, and multiplies `rows` of it for `steps`.
Load stage_of(const Rates& k, const BlockPlan& plan, double steps, int64_t rows, bool matrices,
              bool single) {
  const InputPlan& input = plan.input;
  const WarpgroupShape shape = kShapes[plan.shape];
  const double own_steps = std::ceil(steps / (1 << plan.slice_bits));
  const int64_t busy = least<int64_t>(warpgroups_of(plan), ceil_div(rows, kTileRows * shape.tiles)
                                                               << plan.slice_bits);
  const int conflicts = std::gcd(most(input.window_bytes / kVectorBytes, 1), 8) - 1;
  const int strides = input.channels_last ? 0 : std::gcd(most(input.window_bytes / 4, 1), 8) - 1;
  const double tile =
      k.tile + (matrices ? k.conflict * conflicts : k.by_elements + k.element_conflict * strides) +
      k.column * shape.columns;
  return Load{own_steps * busy * shape.tiles * tile + k.transpose * input.transposed * input.turns +
                  k.x_kib / 1024 * input.segments * input.segment_bytes,
              k.step_wait * own_steps} +
         copying(k, plan, input.copy, input.segments, input.boxes.count ? input.copy.lines : 0,
                 single);
}

// A multiprocessor takes `shared` such loads, a block `own` in a row, and the signals pass through
// memory.
Work overlapped(const Rates& k, Gpu gpu, const Windows& w, const BlockPlan& plan, double serial,
                double results, Load load, double shared, double own) {
  const double bytes = 1.0 * w.instances * w.batch * w.groups *
                       (w.x.length * w.channels + results) * w.element_bytes;
  const double scale = w.element_bytes == 2 ? k.scale_16bit : k.scale_tf32;
  return {scale * serial,
          {scale * shared * load.busy,
           scale * own * (k.alone * load.busy / warpgroups_of(plan) + load.idle),
           scale * k.byte * bytes / gpu.multiprocessors},
          2};
}

Load storing(const Rates& k, const Fprop& p, const FpropPlan& plan) {
  const WarpgroupShape shape = kShapes[plan.shape];
  const bool last = p.y.channels_last();
  const double columns = 1.0 * p.outs * p.phases / plan.column_tiles.divisor(),
               rows = least<int64_t>(plan.rows, p.count);
  const int64_t chunks =
      ceil_div(least<int64_t>(shape.columns, p.outs * p.phases), 1 << plan.chunk_bits);
  const int slow = plan.slice_bits || !(last || plan.plain_stores) ? 1 << plan.slice_bits : 0;
  // A thread waits for each batch of the sources in turn, whatever the others do.
  const double turns = bool(p.sources) * columns * (last ? rows : plan.rows) /
                       (plan.vector_stores ? 4 : 1) / plan.grid.threads;
  return {warpgroups_of(plan) * (k.item + k.chunk * chunks + k.sum * shape.tiles * shape.columns) +
              columns * rows / (plan.vector_stores ? 4 : 1) / kWarp *
                  (k.store + k.slow_store * slow + k.source * p.sources.count()) +
              k.epilogue.of(p) * shape.columns * rows / kWarp +
              (last ? rows : columns) * (plan.vector_stores ? k.vector_line : k.scalar_line),
          turns * k.source_wait};
}

}  // namespace

Work FpropFamily::work(const Problem& problem, const Plan& plan, const Rates& k) {
  const Fprop p = plan.folds ? *folded(problem.fprop) : problem.fprop;
  const WarpgroupShape shape = kShapes[plan.shape];
  const int warpgroups = warpgroups_of(plan), splits = plan.splits.divisor();
  const double taps =
      plan.unfolded ? 1 : (p.taps - 1.0 * p.short_phases / p.phases) / plan.tap_tiles.divisor();
  Load stage =
      stage_of(k, plan, taps * plan.steps_of_tap.divisor(), p.count,
               plan.input.channels_last || plan.input.transposed, plan.unfolded && !plan.overlaid) +
      Load{k.fprop_stage * warpgroups};
  if (!plan.packed_bytes) {
    stage = stage + Load{k.weight_copy * warpgroups + k.weight_piece * warp_pieces(plan.weights),
                         (plan.weights.piece_bytes == 2) * k.half_wait};
  }
  const double packing =
                   plan.packed_bytes ? k.packing + k.packed_kib / 1024 * plan.packed_bytes : 0,
               reducing = splits > 1 ? k.split_k + k.split_sum * splits * warpgroups * shape.tiles *
                                                       shape.columns
                                     : 0;
  const int64_t items = int64_t{plan.items} * splits,
                scattered = p.short_phases && !p.y.channels_last() ? p.out_stride - 1 : 0;
  // Where rows are not whole vectors, adjacent tiles write parts of the same sectors.
  const double ends = !plan.vector_stores && !p.y.channels_last() && p.out_stride == 1
                          ? k.ragged_end / (plan.rows * p.element_bytes)
                          : 0;
  return overlapped(k, problem.gpu, p, plan, k.fprop + packing + reducing,
                    p.count * p.outs * p.phases * (1 + k.scattered * scattered + ends) *
                        (1 + bool(p.preactivation)),
                    stage * plan.split_stages + storing(k, p, plan),
                    ceil_div(items, problem.gpu.multiprocessors),
                    ceil_div(items, plan.grid.blocks));
}

Work WgradFamily::work(const Problem& problem, const Plan& plan, const Rates& k) {
  const Wgrad& c = problem.wgrad;
  const InputPlan& input = plan.input;
  const bool is_half = c.element_bytes == 2;
  const int warpgroups = warpgroups_of(plan), rows = input.channels * input.taps;
  const double kib = plan.columns_bytes / 1024.0;
  const Load dy = copying(k, plan, plan.dy, 1, plan.dy_boxes.count * plan.dy.lines, false) +
                  Load{(is_half || plan.dy_boxes.rounded ? k.dy_kib : k.rounded_kib) * kib};
  const Load stage = stage_of(k, plan, 1.0 * input.windows * c.element_bytes / kStepBytes, rows,
                              is_half && (input.channels_last || input.transposed), false) +
                     dy + Load{k.wgrad_stage * warpgroups};
  const double stages = ceil_div(plan.items, plan.splits),
               shared = ceil_div(plan.grid.blocks, problem.gpu.multiprocessors),
               waves =
                   ceil_div(plan.grid.blocks, problem.gpu.multiprocessors * plan.resident_blocks);
  const int64_t columns = least<int64_t>(kShapes[plan.shape].columns, c.outs);
  const double stores = ceil_div(rows, kWarp) * columns;
  const double ends =
      k.drain * stores * (1 + (1 << plan.slice_bits)) / warpgroups +
      k.drain_chunk * ceil_div(columns, 1 << plan.chunk_bits) +
      k.first_kib / 1024 * (input.segments * input.segment_bytes + plan.columns_bytes);
  const double finishing =
      plan.splits > 1 ? k.finish + k.finish_sum * plan.splits * c.sums.of[0].count : 0;
  return overlapped(k, problem.gpu, c, plan,
                    k.wgrad + finishing + k.wgrad_store * shared * stores + waves * ends,
                    c.count * c.outs, stage, shared * stages, waves * stages);
}

}  // namespace jax_ops::dense::multistage
