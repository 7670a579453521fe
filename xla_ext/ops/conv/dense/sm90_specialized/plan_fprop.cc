#include "ops/conv/dense/sm90_specialized/plan.h"

#include <algorithm>

#include "ops/conv/dense/common/sizing.h"

namespace jax_ops::dense::sm90_specialized {
namespace {

constexpr int kRingMbarrierBytes = (2 * kMaxDepth + 1) * sizeof(uint64_t);

// How many warpgroups of each kind a block has, and how many blocks a multiprocessor.
struct Crew {
  int consumers, producers, blocks;

  bool suits(TileShape shape) const {
    return (consumers + producers) * blocks <= shape.resident() &&
           (!shape.is_wide() || consumers == producers);
  }
  int64_t memory(int shared_bytes) const {
    return block_bytes(blocks, shared_bytes) - kRingMbarrierBytes;
  }
};

constexpr Crew kCrews[] = {{1, 1, 2}, {1, 1, 3}, {1, 2, 1}, {1, 2, 2}, {1, 3, 1}, {2, 1, 2},
                           {2, 2, 1}, {2, 4, 1}, {3, 1, 1}, {3, 3, 1}, {4, 2, 1}};

// Within an instance, the kernel counts elements, positions and lines in 32 bits.
bool suits(const Windows& w, const Signal& other) {
  const double reach = 1.0 * w.taps * w.dilation, rows = w.batch + 1;
  const double farthest =
      w.count * 1.0 * w.stride + reach + std::abs(w.pad) + w.x.length + other.length;
  return suits_tensor_cores(w) && w.count > 0 &&
         rows * most(w.x.batch_stride, other.batch_stride) <= INT32_MAX && farthest <= kMaxCount &&
         (rows + 16) * (w.count + reach) <= kMaxCount / kVectorBytes &&
         1.0 * w.groups * w.outs * w.channels * w.taps <= kMaxCount / 4;
}

// For `windows` at a time. Empty if they take more than shared memory.
std::optional<SlotPlan> plan_slots(const Windows& w, int strips, int taps, int windows) {
  const int64_t reach = (taps - 1) * w.dilation, phases = least(w.stride, reach + 1),
                halo = reach / phases;
  const int64_t lines = windows + halo * (1 + least(w.batch - 1, ceil_div(windows - 1, w.count)));
  if (1.0 * lines * phases * strips * kVectorBytes > kHopperSharedBytes) return {};
  SlotPlan plan{nullptr,
                w.x.instance_stride,
                int(w.x.batch_stride),
                int(w.x.channel_stride),
                int(w.x.position_stride),
                int(w.batch),
                int(w.x.length),
                int(w.channels),
                int(w.stride),
                int(halo),
                SmallDivider(w.count),
                SmallDivider(w.count + halo),
                SmallDivider(phases),
                SmallDivider(strips)};
  plan.channels_last = w.x.channels_last();
  const int piece = piece_bytes(w.channels, w.element_bytes);
  plan.piece_bytes = plan.channels_last && piece > 2 ? piece : 0;
  plan.rounds = balanced(strips, plan.piece_bytes ? 8 : kGathered * w.element_bytes / kVectorBytes);
  plan.batches = SmallDivider(ceil_div(strips, plan.rounds));
  if (plan.channels_last) {
    plan.strip_bytes = kVectorBytes, plan.line_bytes = (strips | 1) * kVectorBytes;
    plan.phase_bytes = lines * plan.line_bytes, plan.bytes = phases * plan.phase_bytes;
    return plan;
  }
  // Eight lanes write eight slots, which must lie in different banks.
  const int64_t spare = phases == 1 ? 0 : (most<int64_t>(8 / ceil_pow2(phases), 1) - lines) & 7;
  plan.line_bytes = kVectorBytes, plan.phase_bytes = (lines + spare) * kVectorBytes;
  plan.strip_bytes = phases * plan.phase_bytes, plan.bytes = strips * plan.strip_bytes;
  return plan;
}

// Each size up to `limit` that cuts `extent` into one, two, three or twice as many even tiles.
std::vector<int> even_cuts(int64_t extent, int64_t limit) {
  std::vector<int> sizes;
  for (int64_t tiles = ceil_div(extent, limit); sizes.empty() || sizes.back() > 1;
       tiles += most<int64_t>(tiles / 2, 1)) {
    if (sizes.empty() || ceil_div(extent, tiles) < sizes.back())
      sizes.push_back(ceil_div(extent, tiles));
  }
  return sizes;
}

// Whether tiles of so many columns are worth a try.
bool suits_columns(int tile, int64_t columns) {
  const int64_t padded = round_up(columns, tile);
  return tile <= 32 ? columns <= 8 * tile && (tile == 16 || columns > 16)
                    : padded <= 1.45 * round_up(columns, 16);
}

// A run has whole strips and no gaps, its blocks begin at the same phase, and it is not too empty.
bool suits_runs(const Plan& plan, const Fprop& p) {
  return kTileShapes[plan.shape].takes_runs() && !plan.x.channels_last &&
         p.channels * p.element_bytes % kVectorBytes == 0 && plan.x.phases.divisor() == p.stride &&
         kWarp % p.stride == 0 &&
         (least<int64_t>(plan.rows(), p.count) + plan.x.halo) * p.stride >=
             (run_blocks(p.element_bytes) - 1) * kWarp;
}

enum class Weights { kStreamed, kResident, kGathered };

void plan_stores(Plan& plan, const Fprop& p) {
  StorePlan& out = plan.stores;
  const TileShape shape = kTileShapes[plan.shape];
  out = {nullptr,
         nullptr,
         p.y.instance_stride,
         int(p.y.batch_stride),
         int(p.y.channel_stride),
         int(p.y.position_stride),
         int(p.y.length),
         int(p.out_stride),
         int(p.out_offset)};
  const bool last = out.channels_last = p.y.channels_last();
  const bool fills_rows = p.out_stride == 1 && p.out_offset == 0 && p.count == p.y.length;
  const int64_t adjacent = last ? p.outs : fills_rows ? p.count : 1;
  out.bytes = piece_bytes(adjacent, p.element_bytes),
  out.pitch = staged_pitch(p.element_bytes, last);
  const int columns = least(shape.columns, kChunkColumns), windows = 16 * shape.tiles;
  const int elements = last ? least<int64_t>(columns, p.outs * p.phases) : windows;
  // With channels first, the phases of a window are adjacent in y but on different staged lines.
  out.lane_bits = least(ceil_log2(ceil_div(elements * p.element_bytes, out.bytes)),
                        last ? 5 : most(5 - ceil_log2(p.phases - p.short_phases), 0));
  const int step = kWarp >> out.lane_bits;
  out.has_even_lines = last ? fills_rows
                            : step % (p.phases - p.short_phases) == 0 &&
                                  step % most<int64_t>(p.short_phases, 1) == 0;
  out.adjacent = last && out.bytes == kVectorBytes && !p.sources.factors
                     ? adjacent_outs(p.element_bytes, shape.columns)
                     : 0;
  const int chunk_bytes = (last ? windows : columns) * out.pitch;
  out.factors_offset = p.sources.factors && p.sources.residual ? chunk_bytes : 0;
  plan.warp_bytes = kWarp * 8 + shape.columns * 12 + out.factors_offset + chunk_bytes;
}

void plan_weights(Plan& plan, const Fprop& p) {
  const int columns = kTileShapes[plan.shape].columns,
            terms = round_up(plan.taps * plan.x.strips.divisor(), 2);
  plan.weights = {{},
                  int(p.at.origin),
                  int(p.at.group),
                  int(p.at.out),
                  int(p.at.channel),
                  int(p.at.tap),
                  terms * columns * kVectorBytes,
                  SmallDivider(terms),
                  SmallDivider(plan.taps),
                  SmallDivider(columns / 4)};
  plan.column_tiles = SmallDivider(plan_columns(plan.weights.kinds, p, columns));
}

// Settles the grid and shared memory of a plan whose tiles are settled.
bool plan_memory(Plan& plan, const Fprop& p, Crew crew, Weights weights, int64_t workspace_bytes,
                 Gpu gpu) {
  const int cluster = plan.grid.cluster;
  const int64_t tiles = p.groups * plan.column_tiles.divisor(),
                items = p.instances * tiles * plan.window_tiles.divisor();
  const int64_t at_once = clustered(gpu, cluster) * crew.blocks / cluster;
  if (items > kMaxCount || (cluster > 1 && items > at_once)) return false;
  plan.items = items, plan.clusters = least(items, at_once);
  plan.resident = weights != Weights::kStreamed;
  if (items > at_once && plan.resident) {
    if (tiles > at_once || p.weight.instance_stride) return false;
    plan.clusters = at_once / tiles * tiles;
  } else if (items > at_once && p.short_phases) {
    // Every cluster should come to the short phases as often.
    const int long_tiles = plan.weights.kinds[1].first / kTileShapes[plan.shape].columns;
    plan.clusters -= long_tiles % std::gcd(at_once, plan.column_tiles.divisor()) != 0;
  }
  plan.grid.blocks = plan.clusters * cluster;
  const double packed =
      1.0 * (p.weight.instance_stride ? p.instances : 1) * tiles * plan.stages * plan.weights.bytes;
  if (weights == Weights::kGathered ? p.weight.type != p.type
                                    : packed > least(workspace_bytes, kMaxCount))
    return false;
  plan.packed_bytes = weights == Weights::kGathered ? 0 : packed;

  plan.table_steps = round_up(plan.weights.terms.divisor() / 2, 2);
  const int warps = 4 * crew.consumers, table_bytes = 2 * plan.table_steps * sizeof(int);
  const int64_t memory =
      crew.memory(gpu.shared_bytes) - warps * plan.warp_bytes - table_bytes - 128;
  const int64_t kept = plan.resident * int64_t{plan.split_stages} * plan.weights.bytes,
                each = plan.x.bytes + !plan.resident * plan.weights.bytes;
  const int64_t all_stages = ceil_div(items, plan.clusters) * plan.split_stages;
  const int splits_bytes = (cluster > 1) * round_up(warps, cluster) * kWarp *
                           kTileShapes[plan.shape].sums() * sizeof(float);
  plan.depth = std::min<int64_t>({(memory - kept) / each, (memory - splits_bytes) / plan.x.bytes,
                                  plan.x.piece_bytes ? kMaxDepth : 4, all_stages});
  if (plan.depth < least<int64_t>(all_stages, 2)) return false;
  plan.weights_offset = round_up(plan.depth * plan.x.bytes, 128);
  plan.stores_offset =
      plan.weights_offset +
      most<int64_t>(plan.resident ? kept : plan.depth * plan.weights.bytes, splits_bytes);
  plan.table_offset = plan.stores_offset + warps * plan.warp_bytes;
  plan.mbarriers_offset = plan.table_offset + table_bytes;
  plan.grid.shared_bytes = plan.mbarriers_offset + kRingMbarrierBytes;
  return true;
}

}  // namespace

void FpropFamily::candidates(const Problem& problem, Emit<Plan> emit) {
  const Fprop& p = problem.fprop;
  // One channel would leave most of each strip empty; the multistage kernel overlays its taps.
  if (problem.pass != Pass::kFprop || p.channels == 1 || !suits(p, p.y) ||
      p.at.group * p.groups > kMaxCount || problem.has_prologue())
    return;
  const int64_t all_strips = ceil_div(p.channels * p.element_bytes, kVectorBytes);
  for (int shape = 0; shape < int{std::size(kTileShapes)}; ++shape) {
    if (!suits_columns(kTileShapes[shape].columns, p.outs * (p.phases - p.short_phases))) continue;
    for (const Crew crew : kCrews) {
      if (!crew.suits(kTileShapes[shape])) continue;
      for (const int taps : even_cuts(p.taps, 64)) {
        for (const int strips : {2, 4, 8, 16}) {
          if (strips >= 2 * all_strips && strips > 2) break;
          if (taps < p.taps && taps * strips < 8) continue;
          Plan plan{};
          plan.shape = shape, plan.consumers = crew.consumers, plan.type = p.type;
          plan.grid.threads = (crew.consumers + crew.producers) * kWarpgroupThreads;
          plan.taps = taps, plan.all_taps = p.taps, plan.dilation = p.dilation, plan.pad = p.pad;
          plan.windows = p.batch * p.count, plan.outs = p.outs;
          plan.groups = SmallDivider(p.groups),
          plan.tap_tiles = SmallDivider(ceil_div(p.taps, taps));
          const int64_t channel_tiles = ceil_div(all_strips, strips);
          const auto x = plan_slots(p, ceil_div(all_strips, channel_tiles), taps,
                                    least(plan.rows(), plan.windows));
          if (!x) break;
          plan.x = *x, plan.stages = channel_tiles * plan.tap_tiles.divisor();
          plan.window_tiles = SmallDivider(ceil_div(plan.windows, plan.rows()));
          plan_weights(plan, p), plan_stores(plan, p);
          if (p.sources && plan.stores.bytes < 4) return;  // too few for an asynchronous copy
          for (const int cluster : {1, 2, 3, 4, 8}) {
            plan.grid.cluster = cluster, plan.cluster = SmallDivider(cluster);
            plan.split_stages = ceil_div(plan.stages, cluster);
            if (cluster > problem.gpu.max_cluster ||
                ceil_div(plan.stages, plan.split_stages) < cluster)
              continue;
            for (const Weights weights :
                 {Weights::kStreamed, Weights::kResident, Weights::kGathered}) {
              if (!plan_memory(plan, p, crew, weights, problem.workspace_bytes, problem.gpu))
                continue;
              emit(plan);
              if (suits_runs(plan, p)) plan.x.in_runs = true, emit(plan), plan.x.in_runs = false;
            }
          }
        }
      }
    }
  }
}

Traits FpropFamily::traits(const Plan& plan) {
  return {plan.x.in_runs ? "runs" : "",
          {{{"tile", plan.shape},
            {"consumers", plan.consumers},
            {"threads", plan.grid.threads},
            {"blocks", plan.grid.blocks},
            {"cluster", plan.grid.cluster},
            {"taps", plan.taps},
            {"strips", plan.x.strips.divisor()},
            {"depth", plan.depth},
            {"weights", plan.resident + !plan.packed_bytes}}}};
}

}  // namespace jax_ops::dense::sm90_specialized
