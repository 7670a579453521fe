// Where the relay kernel's tiles lie, and how its teams read the stages.
#pragma once

#include "device/block.cuh"
#include "device/boxes.cuh"
#include "device/pack.cuh"
#include "ops/dense/relay_plan.h"

namespace jax_ops::dense {

using Quad = Pack<float, kQuad>;
using RelayRows = uint32_t[kRelayBatch / kRelayStep][1][4];

struct RelayBlock {
  int first_column, set, group, part, tiles;

  // Neighbouring blocks take the same tiles, which they then find in L2.
  JAX_OPS_DEVICE explicit RelayBlock(const RelayPlan& plan) {
    const auto [sets_before, column_tile] = plan.column_tiles.divide(device::block_index());
    const auto [groups_before, own_set] = plan.sets.divide(sets_before);
    const auto [own_part, own_group] = plan.groups.divide(groups_before);
    first_column = column_tile * plan.columns, set = own_set, group = own_group, part = own_part;
    tiles = (plan.items - 1 - part) / unsigned(plan.parts) + 1;
  }
};

struct RelayTile {
  int row, window;

  JAX_OPS_DEVICE RelayTile(const RelayPlan& plan, const RelayBlock& block, int turn) {
    const auto [own_row, tile] = plan.window_tiles.divide(block.part + turn * plan.parts);
    row = own_row, window = tile * kTileRows;
  }

  // The first of x that a tap meets.
  JAX_OPS_DEVICE int position(const Product& p, int tap) const {
    return window + tap * int(p.dilation) - int(p.pad);
  }
};

// Calls copy(vector, line, plane, volume) for the box of `signal` that begins at a channel and at
// the vector of a position.
template <bool kLast, typename Copy>
JAX_OPS_DEVICE void locate_box(const RelayPlan& plan, const RelayBlock& block, const Signal& signal,
                               int row, int channel, int position, Copy copy) {
  copy((kLast ? channel : position) >> 2, kLast ? position : channel, block.set,
       (signal.group_stride ? block.group * int(plan.product.batch) : 0) + row);
}

// A thread's way round the ring of stages.
class RelayRing {
 public:
  // The full and the empty Arrivals of each stage come first.
  static constexpr int kBatons = 2 * kRelayDepth, kInput = kBatons + kRelayTeams;

  JAX_OPS_DEVICE RelayRing(const RelayPlan& plan, int turn) : plan_(plan) {
    const auto [laps, stage] = plan.depth.divide(turn * plan.stages);
    stage_ = stage, parity_ = laps & 1;
  }

  static JAX_OPS_DEVICE device::Arrivals& arrivals(const RelayPlan& plan, int index) {
    return shared_at<device::Arrivals>(plan.arrivals_offset)[index];
  }

  static JAX_OPS_DEVICE void prepare(const RelayPlan& plan, int index) {
    const int readers = kTeamThreads * (1 + plan.correlates * kRelayCorrelationTeams);
    if (index > kInput) return;
    arrivals(plan, index)
        .prepare(index < kRelayDepth || index == kInput ? 1
                 : index < kBatons                      ? readers
                                                        : kTeamThreads);
  }

  JAX_OPS_DEVICE float* stage() const {
    return shared_at<float>(plan_.stages_offset + stage_ * plan_.stage_bytes);
  }

  JAX_OPS_DEVICE device::Arrivals& full() const { return arrivals(plan_, stage_); }
  JAX_OPS_DEVICE void await_full() const { full().await(parity_); }
  JAX_OPS_DEVICE void await_empty() const { empty().await(parity_ ^ 1); }
  JAX_OPS_DEVICE void leave_empty() { empty().arrive(), advance(); }

  JAX_OPS_DEVICE void advance() {
    if (++stage_ == plan_.depth.divisor()) stage_ = 0, parity_ ^= 1;
  }

 private:
  JAX_OPS_DEVICE device::Arrivals& empty() const { return arrivals(plan_, kRelayDepth + stage_); }

  const RelayPlan& plan_;
  int stage_, parity_;
};

// Reads a warp's sixteen rows of a unit, whose terms lie along the stage's lines or across them.
// Across, a step takes its even terms first, or lanes would meet in the same banks.
template <bool kAcross, bool kAligned>
class RelayReader {
 public:
  JAX_OPS_DEVICE RelayReader(int pitch, int first_row, int lane)
      : pitch_(pitch),
        own_(device::keep(kAcross    ? first_row + lane / 4 + lane % 4 * 2 * pitch
                          : kAligned ? (first_row + lane % 16) * pitch + lane / 16 * kQuad
                                     : (first_row + lane / 4) * pitch + lane % 4)) {}

  // The term at place i of a quad.
  static JAX_OPS_DEVICE constexpr int term_of(int quad, int i) {
    return kAcross ? quad / 2 * kRelayStep + quad % 2 + 2 * i : quad * kQuad + i;
  }

  // Its inverse.
  static JAX_OPS_DEVICE int quad_of(int term) {
    return kAcross ? (term >> 3) * 2 + (term & 1) : term >> 2;
  }
  static JAX_OPS_DEVICE int place_of(int term) { return term >> kAcross & 3; }

  JAX_OPS_DEVICE void read(const float* unit, int batch, RelayRows& rows) const {
    JAX_OPS_UNROLL
    for (int step = 0; step < kRelayBatch / kRelayStep; ++step) {
      const int term = batch * kRelayBatch + step * kRelayStep;
      if constexpr (kAligned && !kAcross) {
        device::read_matrices<false>(unit + own_ + term, rows[step][0]);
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

JAX_OPS_DEVICE void round_rows(RelayRows& rows) {
  JAX_OPS_UNROLL
  for (auto& step : rows) {
    JAX_OPS_UNROLL
    for (uint32_t& word : step[0]) word = device::round_tf32(word);
  }
}

}  // namespace jax_ops::dense
