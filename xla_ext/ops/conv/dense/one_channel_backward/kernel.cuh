#pragma once

#include "device/block.cuh"
#include "ops/conv/dense/common/rounding.cuh"
#include "ops/conv/dense/common/warpgroup.cuh"
#include "ops/conv/dense/one_channel_backward/plan.h"
#include "ops/reduce/team.cuh"

namespace jax_ops::dense::one_channel_backward {

// With one channel in, dy is nearly all the memory traffic, so both gradients come from one pass
// over it. A warpgroup has a square of windows and outs, and multiplies it both ways: by x, for
// sums of dweight that stay in registers, and by the weights, for what each tap of each window adds
// to dx.
template <typename T>
struct Kernel {
  static constexpr int kThreads = kMaxWarpgroups * kWarpgroupThreads,
                       kMinBlocks = kIsHalf<T> && device::kBuildsHopper ? 2 : 1;
  static constexpr int kStep = kStepBytes / sizeof(T), kSteps = kTileRows / kStep;
  static constexpr int kBatch = kSteps / 2;
  using Sums = float[1][kMaxTaps / 2];
  using Rows = uint32_t[kBatch][1][4];

  // The lane's share of the parameters' gradients, for the outs of one round.
  struct Totals {
    Sums weights;
    float bias[2];
  };

  Wgrad c;
  Plan plan;
  Operand weight;
  T* dx;
  device::TensorMap dy_map;

  static JAX_OPS_DEVICE int block_outs() {
    return device::thread_count() / kWarpgroupThreads * kTileRows;
  }
  JAX_OPS_DEVICE int lines() const { return c.dy.channels_last() ? kTileRows : block_outs(); }

  // The block's i-th stage. Its channel is dy's.
  JAX_OPS_DEVICE Corner locate(int i) const {
    const auto [split, instance] = plan.instances.divide(device::block_index());
    const int turn = plan.rounds == 1 ? i : i / kMaxRounds, round = i - turn * plan.rounds;
    const auto [row, tile] = plan.window_tiles.divide(split + turn * plan.splits);
    return {instance, row, 0, round * block_outs(), 0, tile * (kTileRows - plan.halo) - plan.halo};
  }

  // Lines past the last tap are left as they are: their sums are never read.
  static JAX_OPS_DEVICE void put(char* panels, int tap, int index, float value) {
    value = device::as_float(as_factor<T>(value));
    Pack<T, 1>::of(&value).store_shared(
        reinterpret_cast<T*>(panels + device::panel_offset(kMaxTaps, tap, index * sizeof(T))));
  }

  JAX_OPS_DEVICE void stage_weights(int instance) const {
    const int taps = c.taps;
    JAX_OPS_ROLLED
    for (int out = device::thread_index(); out < plan.rounds * block_outs();
         out += device::thread_count()) {
      const int64_t first = instance * weight.instance_stride + least(out, int(c.outs) - 1) * taps;
      JAX_OPS_ROLLED
      for (int tap = 0; tap < taps; ++tap) {
        const float value = load_as<float>(weight.data, weight.type, first + tap);
        put(device::shared<char>() + plan.weights_offset, tap, out, out < int(c.outs) ? value : 0);
      }
    }
  }

  JAX_OPS_DEVICE void fill_pieces(const Corner& at, char* stage) const {
    if (!plan.dy_boxes.count) {
      copy_rectangle<T, 1>(plan.dy, c.dy, c.outs, at, at.window, [&](uint32_t line, uint32_t byte) {
        return stage + device::panel_offset(lines(), line, byte);
      });
    }
    const int index = device::thread_index() % kTileRows, window = int(at.window) + index;
    const bool owned = index >= plan.halo && window < int(c.count);
    const T* x = static_cast<const T*>(c.x.data) + c.x.offset(at.instance, at.row, 0, 0);
    JAX_OPS_ROLLED
    for (int tap = device::thread_index() / kTileRows; tap < int(c.taps);
         tap += device::thread_count() / kTileRows) {
      const int position = window * int(c.stride) + tap - int(c.pad);
      Pack<T, 1> value{};
      value.load_if(owned && unsigned(position) < unsigned(c.x.length), x + position);
      put(stage + plan.columns_bytes, tap, index, value[0]);
    }
  }

  // A batch of steps of the warp's rows of its warpgroup's square, whose reduction index runs along
  // the lines of the stage or else across them.
  JAX_OPS_DEVICE void read(const char* stage, int warp, bool along, int first, Rows& rows) const {
    const int own = warp / 4 * kTileRows, row = warp % 4 * 16, lane = own_lane();
    const char* square = stage + (c.dy.channels_last() ? own * kTileRows * int{sizeof(T)}
                                                       : own * device::kPanelLineBytes);
    const auto at = [&](int line, int element) {
      return square + device::panel_offset(lines(), line, element * sizeof(T));
    };
    if (along) {
      JAX_OPS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        device::ldmatrix<false>(at(row + lane % 16, (first + i) * kStep + lane / 16 * kVectorOf<T>),
                                rows[i][0]);
      }
    } else if constexpr (kIsHalf<T>) {
      const char* from = at(lane % 8 + lane / 16 * 8, row + (lane & 8));
      JAX_OPS_UNROLL
      for (int i = 0; i < kBatch; ++i)
        device::ldmatrix<true>(from + (first + i) * kStep * device::kPanelLineBytes, rows[i][0]);
    } else {
      JAX_OPS_UNROLL
      for (int word = 0; word < 4; ++word) {
        const char* from = at(lane % 4 + word / 2 * 4, row + lane / 4 + word % 2 * 8);
        JAX_OPS_UNROLL
        for (int i = 0; i < kBatch; ++i)
          rows[i][0][word] = shared_word<4>(from + (first + i) * kStep * device::kPanelLineBytes);
      }
    }
  }

  static JAX_OPS_DEVICE void multiply(Sums& sums, Rows& rows, const char* columns, int step) {
    JAX_OPS_UNROLL
    for (int i = 0; i < 4 * kBatch && !kIsHalf<T>; ++i)
      rows[i / 4][0][i % 4] = device::round_tf32(rows[i / 4][0][i % 4]);
    device::multiply<T, kMaxTaps, false>(sums, rows, columns, kMaxTaps, step);
  }

  // Adds the lane's owned windows of its two outs. A halo is never longer than 16 windows.
  JAX_OPS_DEVICE void add_dy(const Rows& rows, int first, float (&totals)[2]) const {
    constexpr int kPerWord = 4 / sizeof(T);
    JAX_OPS_UNROLL
    for (int i = 0; i < 4 * kBatch * kPerWord; ++i) {
      const int step = i / kPerWord / 4, word = i / kPerWord % 4;
      const int window = (first + step) * kStep + word / 2 * kVectorOf<T> + i % kPerWord;
      if (window >= kMaxTaps || window + own_lane() % 4 * kPerWord >= plan.halo)
        totals[word % 2] += Pack<T, kPerWord>{rows[step][0][word]}[i % kPerWord];
    }
  }

  // The item owns the positions from where its first owned window begins to where the next item's
  // does.
  JAX_OPS_DEVICE void store_dx(const Corner& at, int warp, const Sums& sums) const {
    constexpr int kWarpgroupSums = kMaxTaps * kSpreadPitch;
    float* spread = reinterpret_cast<float*>(device::shared<char>() + plan.spread_offset);
    float* mine = spread + warp / 4 * kWarpgroupSums + own_lane() % 4 * 2 * kSpreadPitch +
                  warp % 4 * 16 + own_lane() / 4;
    JAX_OPS_UNROLL
    for (int i = 0; i < kMaxTaps / 2; ++i)
      mine[(i / 4 * 8 + i % 2) * kSpreadPitch + i / 2 % 2 * 8] = sums[0][i];
    device::sync_block();
    const int stride = c.stride, start = int(at.window) * stride - int(c.pad);
    T* row = dx + (at.instance * c.batch + at.row) * c.x.length;
    JAX_OPS_ROLLED
    for (int i = plan.halo * stride + device::thread_index(); i < kTileRows * stride;
         i += device::thread_count()) {
      if (unsigned(start + i) >= unsigned(c.x.length)) continue;
      auto [window, tap] = plan.stride.divide(i);
      float total = 0;
      JAX_OPS_ROLLED
      for (; tap < int(c.taps); tap += stride, --window) {
        JAX_OPS_UNROLL
        for (int warpgroup = 0; warpgroup < kMaxWarpgroups; ++warpgroup) {
          if (warpgroup * kWarpgroupThreads < device::thread_count())
            total += spread[warpgroup * kWarpgroupSums + tap * kSpreadPitch + window];
        }
      }
      store_value(row + (start + i), total);
    }
  }

  JAX_OPS_DEVICE void store_sums(int first_out, const Totals& totals) const {
    const auto [split, instance] = plan.instances.divide(device::block_index());
    JAX_OPS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int out = first_out + own_lane() / 4 + 8 * half;
      const float total = reduce::sum_lanes(totals.bias[half], 1, 4);
      if (out >= int(c.outs)) continue;
      const int64_t index = instance * c.outs + out;
      if (c.sums.of[1].data && own_lane() % 4 == 0)
        reduce::store_sum(c.sums.of[1], split, index, total);
      JAX_OPS_UNROLL
      for (int i = 0; i < kMaxTaps / 4; ++i) {
        const int tap = i / 2 * 8 + own_lane() % 4 * 2 + i % 2;
        if (tap < int(c.taps))
          reduce::store_sum(c.sums.of[0], split, index * c.taps + tap,
                            totals.weights[0][i / 2 * 4 + 2 * half + i % 2]);
      }
    }
  }

  JAX_OPS_DEVICE void operator()() const {
    const int warp = device::from_lane(device::thread_index() / kWarp, 0);
    const int items =
        (plan.items - 1 - plan.instances.quotient(device::block_index())) / unsigned(plan.splits) +
        1;
    Pipeline pipeline(plan, items * plan.rounds);
    Totals totals{}, other{};  // two rounds swap them
    JAX_OPS_ROLLED
    for (int item = 0; item < items; ++item) {
      Sums for_x = {};
      JAX_OPS_ROLLED
      for (int round = 0; round < plan.rounds; ++round) {
        const char* stage = pipeline.next(
            [&](int ahead, char* to, device::Mbarrier& mbarrier) {
              const Corner at = locate(ahead);
              copy_boxes<T>(mbarrier, dy_map, plan.dy_boxes, c, c.dy, at, at.window, to);
            },
            [&](int ahead, char* to) {
              const Corner at = locate(ahead);
              fill_pieces(at, to);
              if (ahead == 0) stage_weights(at.instance);
            });
        const int square = round * block_outs() / kTileRows + warp / 4;
        JAX_OPS_UNROLL
        for (int step = 0; step < kSteps; step += kBatch) {
          Rows rows;
          read(stage, warp, c.dy.channels_last(), step, rows);
          multiply(for_x, rows,
                   device::shared<char>() + plan.weights_offset +
                       square * kMaxTaps * kTileRows * int{sizeof(T)},
                   step);
          read(stage, warp, !c.dy.channels_last(), step, rows);
          if (c.sums.of[1].data) add_dy(rows, step, totals.bias);
          multiply(totals.weights, rows, stage + plan.columns_bytes, step);
        }
        if (plan.rounds == 1) break;
        const Totals done = totals;
        totals = other, other = done;
      }
      store_dx(locate(item * plan.rounds), warp, for_x);
    }
    store_sums(warp * 16, totals);
    store_sums(block_outs() + warp * 16, other);
  }
};

}  // namespace jax_ops::dense::one_channel_backward
