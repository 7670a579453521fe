// What the plans of fprop and wgrad share.
#pragma once

#include "ops/conv/dense/common/sizing.h"
#include "ops/conv/dense/sm90_specialized/plan.h"

namespace jax_ops::dense::sm90_specialized {

inline constexpr int kRingMbarrierBytes = (2 * kMaxDepth + 1) * sizeof(uint64_t);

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

inline constexpr Crew kCrews[] = {{1, 1, 2}, {1, 1, 3}, {1, 2, 1}, {1, 2, 2}, {1, 3, 1}, {2, 1, 2},
                                  {2, 2, 1}, {2, 4, 1}, {3, 1, 1}, {3, 3, 1}, {4, 2, 1}};

// An H100's multiprocessors come in groups, which clusters of over two blocks do not divide.
inline constexpr int kClustered = 120;

inline int64_t clusters_at_once(int cluster, int blocks) {
  return (cluster <= 2   ? kNominalMultiprocessors
          : cluster == 3 ? 117
                         : kClustered) *
         blocks / cluster;
}

// Within an instance, these kernels count elements, positions and lines in 32 bits.
inline bool suits(const Windows& w, const Signal& other) {
  const double reach = 1.0 * w.taps * w.dilation, rows = w.batch + 1;
  const double farthest =
      w.count * 1.0 * w.stride + reach + std::abs(w.pad) + w.x.length + other.length;
  return suits_tensor_cores(w) && w.count > 0 &&
         rows * most(w.x.batch_stride, other.batch_stride) <= INT32_MAX && farthest <= kMaxCount &&
         (rows + 16) * (w.count + reach) <= kMaxCount / kVectorBytes &&
         1.0 * w.groups * w.outs * w.channels * w.taps <= kMaxCount / 4;
}

// For `windows` at a time, which cross up to `crossings` ends of rows. Empty if they take more
// than shared memory.
inline std::optional<SlotPlan> plan_slots(const Windows& w, int strips, int taps, int windows,
                                          int64_t crossings, bool is_x) {
  const int64_t reach = (taps - 1) * w.dilation, phases = least(w.stride, reach + 1),
                halo = reach / phases;
  const int64_t lines = windows + halo * (1 + least(crossings, ceil_div(windows - 1, w.count)));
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
  // Eight lanes write eight strips or slots, which must lie in different banks.
  const auto spread = [](int64_t vectors, int64_t ways) {
    return ways == 1 ? vectors
                     : vectors + (most<int64_t>(8 / ceil_pow2(ways), 1) - vectors % 8 + 8) % 8;
  };
  const int64_t phase = spread(lines, phases);
  plan.phase_bytes = phase * kVectorBytes;
  plan.strip_bytes =
      (plan.channels_last ? spread(phases * phase, strips) : phases * phase) * kVectorBytes;
  plan.line_bytes = kVectorBytes, plan.bytes = strips * plan.strip_bytes;
  if (is_x && plan.channels_last) {
    plan.strip_bytes = kVectorBytes, plan.line_bytes = (strips | 1) * kVectorBytes;
    plan.phase_bytes = lines * plan.line_bytes, plan.bytes = phases * plan.phase_bytes;
  }
  return plan;
}

inline void plan_base(BasePlan& plan, const Windows& w, int shape, Crew crew, int cluster,
                      int taps) {
  plan.shape = shape, plan.consumers = crew.consumers;
  plan.grid.threads = (crew.consumers + crew.producers) * kWarpgroupThreads,
  plan.grid.cluster = cluster;
  plan.taps = taps, plan.all_taps = w.taps, plan.dilation = w.dilation, plan.pad = w.pad;
  plan.windows = w.batch * w.count, plan.outs = w.outs, plan.type = w.type;
  plan.cluster = SmallDivider(cluster), plan.groups = SmallDivider(w.groups);
  plan.tap_tiles = SmallDivider(ceil_div(w.taps, taps));
}

// Each size up to `limit` that cuts `extent` into one, two, three or twice as many even tiles.
inline std::vector<int> even_cuts(int64_t extent, int64_t limit) {
  std::vector<int> sizes;
  for (int64_t tiles = ceil_div(extent, limit); sizes.empty() || sizes.back() > 1;
       tiles += most<int64_t>(tiles / 2, 1)) {
    if (sizes.empty() || ceil_div(extent, tiles) < sizes.back())
      sizes.push_back(ceil_div(extent, tiles));
  }
  return sizes;
}

// Whether tiles of so many columns are worth a try.
inline bool suits_columns(int tile, int64_t columns) {
  const int64_t padded = round_up(columns, tile);
  return tile <= 32 ? columns <= 8 * tile && (tile == 16 || columns > 16)
                    : padded <= 1.45 * round_up(columns, 16);
}

}  // namespace jax_ops::dense::sm90_specialized
