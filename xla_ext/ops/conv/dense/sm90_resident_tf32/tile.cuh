// Where the tiles lie, and how the warpgroups read the stages.
#pragma once

#include "ops/conv/dense/common/ring.cuh"
#include "ops/conv/dense/sm90_resident_tf32/plan.h"
#include "ops/conv/epilogue.cuh"

namespace jax_ops::dense::sm90_resident_tf32 {

using Quad = Pack<float, kQuad>;
using Rows = uint32_t[kBatchTerms / kStepTerms][1][4];

struct Block {
  int first_column, group, instance, split, tiles;

  // Neighbouring blocks take the same tiles, which they then find in L2.
  JAX_OPS_DEVICE explicit Block(const Plan& plan) {
    const auto [groups_before, column_tile] = plan.column_tiles.divide(device::block_index());
    const auto [instances_before, own_group] = plan.groups.divide(groups_before);
    const auto [own_split, own_instance] = plan.instances.divide(instances_before);
    first_column = column_tile * plan.columns, group = own_group, instance = own_instance,
    split = own_split;
    tiles = (plan.items - 1 - split) / unsigned(plan.splits) + 1;
  }
};

struct Tile {
  int row, window;

  JAX_OPS_DEVICE Tile(const Plan& plan, const Block& block, int turn) {
    const auto [own_row, tile] = plan.window_tiles.divide(block.split + turn * plan.splits);
    row = own_row, window = tile * kTileRows;
  }

  // The first of x that a tap meets.
  JAX_OPS_DEVICE int position(const Fprop& p, int tap) const {
    return window + tap * int(p.dilation) - int(p.pad);
  }
};

// Calls copy(vector, line, plane, volume) for the box of `signal` that begins at a channel and at
// the vector of a position.
template <bool kLast, typename Copy>
JAX_OPS_DEVICE void locate_box(const Plan& plan, const Block& block, const Signal& signal, int row,
                               int channel, int position, Copy copy) {
  copy((kLast ? channel : position) >> 2, kLast ? position : channel, block.group,
       (signal.instance_stride ? block.instance * int(plan.fprop.batch) : 0) + row);
}

struct Ring : BasicRing<Plan, kMaxDepth> {
  static constexpr int kBatons = 2 * kMaxDepth, kInput = kBatons + kConsumers,
                       kArrivals = kInput + 1;

  // Begins at a tile's first stage.
  JAX_OPS_DEVICE Ring(const Plan& plan, int turn)
      : BasicRing(plan, plan.lap.divide(turn * plan.stages).remainder,
                  plan.lap.quotient(turn * plan.stages)) {}

  static JAX_OPS_DEVICE void prepare(const Plan& plan, int index) {
    const int readers = kWarpgroupThreads * (1 + plan.has_wgrad * kWgradConsumers);
    if (index >= kArrivals + kMaxDepth) return;
    mbarrier(plan, index)
        .prepare(index < kMaxDepth ? plan.pullback ? kPullbackThreads : 1
                 : index < kBatons ? readers
                 : index < kInput  ? kWarpgroupThreads
                                   : 1);
  }

  // With a pullback, a stage arrives before it is full.
  JAX_OPS_DEVICE device::Mbarrier& arrival() const { return mbarrier(plan, kArrivals + stage); }
  JAX_OPS_DEVICE void await_arrival() const { arrival().await(parity_); }

  JAX_OPS_DEVICE float* data() const {
    return shared_at<float>(plan.stages_offset + stage * plan.stage_bytes);
  }

  JAX_OPS_DEVICE float* preactivation() const {
    return data() + plan.depth * plan.stage_bytes / sizeof(float);
  }
};

// Reads a warp's sixteen rows of a unit, whose terms lie along the stage's lines or across them.
// Across, a step takes its even terms first, or lanes would meet in the same banks.
template <bool kAcross, bool kAligned>
class StageReader {
 public:
  JAX_OPS_DEVICE StageReader(int pitch, int first_row, int lane)
      : pitch_(pitch),
        own_(device::keep(kAcross    ? first_row + lane / 4 + lane % 4 * 2 * pitch
                          : kAligned ? (first_row + lane % 16) * pitch + lane / 16 * kQuad
                                     : (first_row + lane / 4) * pitch + lane % 4)) {}

  // The term at place i of a quad.
  static JAX_OPS_DEVICE constexpr int term_of(int quad, int i) {
    return kAcross ? quad / 2 * kStepTerms + quad % 2 + 2 * i : quad * kQuad + i;
  }

  // Its inverse.
  static JAX_OPS_DEVICE int quad_of(int term) {
    return kAcross ? (term >> 3) * 2 + (term & 1) : term >> 2;
  }
  static JAX_OPS_DEVICE int place_of(int term) { return term >> kAcross & 3; }

  JAX_OPS_DEVICE void read(const float* unit, int batch, Rows& rows) const {
    JAX_OPS_UNROLL
    for (int step = 0; step < kBatchTerms / kStepTerms; ++step) {
      const int term = batch * kBatchTerms + step * kStepTerms;
      if constexpr (kAligned && !kAcross) {
        device::ldmatrix<false>(unit + own_ + term, rows[step][0]);
      } else {
        JAX_OPS_UNROLL
        for (int i = 0; i < 4; ++i) {
          const int offset = kAcross ? (term + i / 2) * pitch_ + i % 2 * 8
                                     : i % 2 * 8 * pitch_ + term + i / 2 * kQuad;
          device::read_shared<4>(unit + own_ + offset, &rows[step][0][i]);
        }
      }
    }
  }

 private:
  int pitch_, own_;
};

JAX_OPS_DEVICE void round_rows(Rows& rows) {
  JAX_OPS_UNROLL
  for (auto& step : rows) {
    JAX_OPS_UNROLL
    for (uint32_t& word : step[0]) word = device::round_tf32(word);
  }
}

}  // namespace jax_ops::dense::sm90_resident_tf32
