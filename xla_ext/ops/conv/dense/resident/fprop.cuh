#pragma once

#include "ops/conv/dense/common/warpgroup.cuh"
#include "ops/conv/dense/resident/plan.h"
#include "ops/conv/epilogue.cuh"

namespace jax_ops::dense::resident {

// A narrow product is bound by shared memory and barriers, so this one reads its weights once,
// needs two barriers for an item, and stores its sums straight from registers. The next item's x
// travels while the warpgroups multiply the transposed copy of this one's.
template <typename T, int N>
struct FpropKernel {
  using Me = Member<T, N, kResidentTiles>;
  static constexpr int kThreads = WarpgroupShape{N, kResidentTiles}.resident() * kWarpgroupThreads,
                       kMinBlocks = 1;

  Fprop p;
  Plan plan;
  const char* packed;
  device::TensorMap x_map;

  // The grid is a multiple of the groups, so a block keeps to one.
  JAX_OPS_DEVICE Corner locate(int item) const {
    const auto [window_tiles_before, group] = plan.groups.divide(item);
    const auto [rows_before, window_tile] = plan.window_tiles.divide(window_tiles_before);
    const auto [instance, row] = plan.batch.divide(rows_before);
    return {instance, row, group, 0, 0, int64_t{window_tile} * plan.rows};
  }

  JAX_OPS_DEVICE device::Mbarrier& mbarrier() const {
    return *reinterpret_cast<device::Mbarrier*>(device::shared<char>() + plan.mbarriers_offset);
  }

  JAX_OPS_DEVICE float* biases() const {
    return reinterpret_cast<float*>(device::shared<char>() + plan.table_offset);
  }

  JAX_OPS_DEVICE void fill(int item) const {
    char* to = device::shared<char>() + plan.columns_bytes;
    if (plan.has_pieces) {
      copy_input<T, 4>(p, plan.input, locate(item), to);
      device::cp_async_commit();
    } else if (device::thread_index() == 0) {
      mbarrier().expect(plan.boxed_bytes);
      copy_input<T>(mbarrier(), x_map, p, plan.input, locate(item), to);
    }
  }

  JAX_OPS_DEVICE void load_parameters(int group) const {
    const int me = device::thread_index();
    JAX_OPS_ROLLED
    for (int byte = me * kVectorBytes; byte < plan.columns_bytes;
         byte += device::thread_count() * kVectorBytes) {
      device::cp_async<kVectorBytes>(device::shared<char>() + byte,
                                     packed + group * plan.columns_bytes + byte, true);
    }
    device::cp_async_commit();
    if (me < N)
      biases()[me] = me < int(p.outs) ? load_bias<float>(p.bias, 0, group * p.outs + me) : 0;
  }

  // A warp has 32 windows. The four rows that lanes 4g to 4g + 3 hold are windows 4g to 4g + 3,
  // which they can store in one piece. The order of the four changes with g, or else the eight rows
  // of a matrix would share their banks.
  static JAX_OPS_DEVICE int window_of(int tile, int row) {
    const int g = row % 8;
    return device::thread_index() / kWarp * kWarp + 4 * g + ((2 * tile + row / 8) ^ g / 2);
  }

  JAX_OPS_DEVICE void store(const Me& me, const Corner& at, void* data) const {
    const int64_t window = at.window + device::thread_index() / 4 * 4;
    const int first = me.lane % 4 * 2, outs = window < p.count ? int(p.outs) - first : 0;
    const uint32_t order = me.lane / 8 * 0x2222;
    T* to =
        static_cast<T*>(data) + p.y.offset(at.instance, at.row, at.group * p.outs + first, window);
    JAX_OPS_UNROLL
    for (int i = 0; i < N / 4; ++i) {
      const int own = i / 2 * 4 + i % 2;
      const uint32_t low = device::round_pair<T>(me.sums[0][own], me.sums[0][own + 2]),
                     high = device::round_pair<T>(me.sums[1][own], me.sums[1][own + 2]);
      const Pack<T, 4> four{device::pick_bytes(low, high, 0x3210 ^ order),
                            device::pick_bytes(low, high, 0x7654 ^ order)};
      four.store_if(i / 2 * 8 + i % 2 < outs, to);
      to = device::advanced(to, p.y.channel_stride * (i % 2 ? 7 : 1) * int{sizeof(T)});
    }
  }

  JAX_OPS_DEVICE void multiply(Me& me, const char* x) const {
    JAX_OPS_UNROLL
    for (int j = 0; j < N / 8; ++j) {
      const auto pair = Pack<float, 2>::load_shared(biases() + 8 * j + me.lane % 4 * 2);
      JAX_OPS_UNROLL
      for (int i = 0; i < 4 * kResidentTiles; ++i) me.sums[i / 4][4 * j + i % 4] = pair[i % 2];
    }
    const int per_tap = plan.steps_of_tap.divisor(), steps = plan.taps * per_tap;
    const int next_tap = plan.input.tap_bytes - per_tap * kStepBytes;
    const auto run = [&]<int kSteps>(std::integral_constant<int, kSteps>) {
      JAX_OPS_ROLLED
      for (int step = 0, left = per_tap; step < steps; step += kSteps) {
        typename Me::Rows rows[kSteps];
        JAX_OPS_UNROLL
        for (int i = 0; i < kSteps * kResidentTiles; ++i) {
          device::ldmatrix<false>(
              x + me.offsets[i % kResidentTiles][0] + i / kResidentTiles * kStepBytes,
              rows[i / kResidentTiles][i % kResidentTiles]);
        }
        x += kSteps * kStepBytes;
        if ((left -= kSteps) == 0) left = per_tap, x += next_tap;
        const char* panel = device::shared<char>() + (step >> 2) * N * device::kPanelLineBytes;
        device::multiply<T, N, false>(me.sums, rows, panel, N, step & (4 - kSteps));
      }
    };
    per_tap % 2 ? run(std::integral_constant<int, 1>{}) : run(std::integral_constant<int, 2>{});
  }

  JAX_OPS_DEVICE void operator()() const {
    const Corner first = locate(device::block_index());
    if (!plan.has_pieces && device::thread_index() == 0) mbarrier().prepare();
    device::sync_block();  // or racecheck takes `prepare` for the work of the whole warp
    fill(device::block_index());
    load_parameters(first.group);
    Me me(plan);
    // Tiles are whole vectors apart, so all have the same skew. Rows past the last window repeat
    // it.
    me.set_offsets([&](int tile, int) {
      return least(window_of(tile, me.lane % 16), plan.input.windows - 1) *
                 plan.input.window_bytes +
             first.skew<T>(p, plan.input) * plan.input.position_bytes + me.lane / 16 * kVectorBytes;
    });
    const int blocks = plan.grid.blocks;
    JAX_OPS_ROLLED
    for (int item = device::block_index(), parity = 0; item < plan.items;
         item += blocks, parity ^= 1) {
      device::cp_async_wait(0);
      device::sync_block();
      if (!plan.has_pieces) mbarrier().await(parity);
      const char* x = readable_input<T>(plan, device::shared<char>());
      if (item + blocks < plan.items) fill(item + blocks);
      multiply(me, x);
      const Corner at = locate(item);
      if (!JAX_OPS_LIKELY(p.activation.kind == Activation::kNone)) {
        if (p.preactivation) store(me, at, p.preactivation);
        JAX_OPS_UNROLL
        for (auto& sums : me.sums) activate<N / 2>(p.activation, sums);
      }
      store(me, at, p.y.data);
    }
  }
};

}  // namespace jax_ops::dense::resident
