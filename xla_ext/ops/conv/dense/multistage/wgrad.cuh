#pragma once

#include "ops/conv/dense/common/rounding.cuh"
#include "ops/conv/dense/common/warpgroup.cuh"
#include "ops/conv/dense/multistage/plan.h"
#include "ops/reduce/team.cuh"

namespace jax_ops::dense::multistage {

// The reduction runs over windows, and row r is channel r % channels of tap r / channels. The sums
// stay in registers until the block has seen all of its windows.
template <typename T, int kShape>
struct WgradKernel {
  static constexpr int kThreads =
                           kShapes[kShape].resident(device::kBuildsHopper) * kWarpgroupThreads,
                       kMinBlocks = 1;
  static constexpr int N = kShapes[kShape].columns, kTiles = kShapes[kShape].tiles;
  static constexpr int kVector = kVectorOf<T>, kSquares = (N + 15) / 16;
  using Me = Member<T, N, kTiles>;
  using Rows = typename Me::Rows;

  Wgrad c;
  WgradPlan plan;
  device::TensorMap x_map, dy_map;

  struct Tile : Corner {
    int out, split, first_bias;
  };

  // Neighbouring blocks take the same windows, which they then find in L2.
  JAX_OPS_DEVICE Tile own_tile() const {
    const auto [channel_tiles_before, tap_tile] = plan.tap_tiles.divide(device::block_index());
    const auto [column_tiles_before, channel_tile] =
        plan.channel_tiles.divide(channel_tiles_before);
    const auto [groups_before, column_tile] = plan.column_tiles.divide(column_tiles_before);
    const auto [instances_before, group] = plan.groups.divide(groups_before);
    const auto [split, instance] = plan.instances.divide(instances_before);
    return {{instance, 0, group, channel_tile * plan.input.channels, tap_tile * plan.input.taps, 0},
            column_tile * N,
            split,
            least(channel_tile * plan.tap_tiles.divisor() + tap_tile, N) * bias_columns()};
  }

  // From the end, where the kernel before this one is likely to have left its last data in L2.
  JAX_OPS_DEVICE Tile locate(Tile at, int i) const {
    const auto [row, window_tile] =
        plan.window_tiles.divide(plan.items - 1 - (at.split + i * plan.splits));
    at.row = row, at.window = int64_t{window_tile} * plan.input.windows;
    return at;
  }

  JAX_OPS_DEVICE bool transposed() const { return kIsHalf<T> && c.dy.channels_last(); }

  JAX_OPS_DEVICE int dy_lines() const { return transposed() ? plan.input.windows : N; }

  static JAX_OPS_DEVICE Corner of_dy(const Tile& at) {
    return {at.instance, at.row, at.group, at.out};
  }

  JAX_OPS_DEVICE void fill_boxes(const Tile& at, char* stage, device::Mbarrier& mbarrier) const {
    copy_boxes<T>(mbarrier, dy_map, plan.dy_boxes, c, c.dy, of_dy(at), at.window, stage);
    if (plan.input.boxes.count)
      copy_input<T>(mbarrier, x_map, c, plan.input, at, stage + plan.columns_bytes);
  }

  JAX_OPS_DEVICE void fill_pieces(const Tile& at, char* stage) const {
    const bool turns = !kIsHalf<T> && c.dy.channels_last();
    if (!plan.dy_boxes.count) {
      copy_rectangle<T, Me::kSpareVectors>(
          plan.dy, c.dy, c.outs, of_dy(at), at.window, [&](uint32_t line, uint32_t byte) {
            return stage + device::panel_offset(dy_lines(), turns ? byte / 4 : line,
                                                turns ? 4 * line : byte);
          });
    }
    if (!plan.input.boxes.count)
      copy_input<T, Me::kSpareVectors>(c, plan.input, at, stage + plan.columns_bytes);
  }

  JAX_OPS_DEVICE bool reads_matrices() const {
    return kIsHalf<T> && (plan.input.channels_last || plan.input.transposed);
  }

  // Rows past the last repeat the first.
  JAX_OPS_DEVICE int row_offset(const Me& me, int skew, int tile, int half) const {
    const InputPlan& input = plan.input;
    const auto [tap, channel] =
        plan.channels.divide(me.row(tile, reads_matrices() ? me.lane & 8 : me.lane / 4 + 8 * half));
    const int window =
        reads_matrices() ? me.lane % 8 + me.lane / 16 * 8 : me.lane % 4 * Me::kPerWord;
    const int own = tap < input.taps ? tap * input.tap_bytes + channel * input.channel_bytes +
                                           input.gaps_before(skew + tap * input.tap_positions)
                                     : input.gaps_before(skew);
    return window * input.window_bytes + skew * input.position_bytes + own;
  }

  JAX_OPS_DEVICE void multiply(Me& me, const Tile& at, const char* stage) const {
    const int windows = least<int64_t>(c.count - at.window, plan.input.windows),
              pitch = plan.input.window_bytes;
    const char* x = readable_input<T>(plan, stage);
    const bool busy = (me.first_row & -kTileRows) < plan.input.channels * plan.input.taps;
    const Range steps = me.share(busy ? (windows + Me::kStep - 1) / Me::kStep : 0);
    // dy is zero past its end, but x need not be finite there.
    const auto run = [&]<bool kTransposed>(std::bool_constant<kTransposed>, auto read_tile) {
      me.template multiply<kTransposed>(
          steps, stage, dy_lines(),
          [&](int step, Rows& rows) {
            JAX_OPS_UNROLL
            for (int tile = 0; tile < kTiles; ++tile)
              read_tile(me.offsets[tile], x + step * Me::kStep * pitch, rows[tile]);
          },
          [&](int step, Rows& rows) { me.keep_first(windows - step * Me::kStep, rows); },
          windows / Me::kStep);
    };
    const auto in_either_order = [&](auto read_tile) {
      if constexpr (kIsHalf<T>) {
        if (transposed()) return run(std::true_type{}, read_tile);
      }
      run(std::false_type{}, read_tile);
    };
    if (reads_matrices()) {
      in_either_order([&](const int (&own)[2], const char* from, uint32_t (&words)[4]) {
        device::ldmatrix<true>(from + own[0], words);
      });
    } else {
      in_either_order([&](const int (&own)[2], const char* from, uint32_t (&words)[4]) {
        read_elements<T>(from, own, pitch, words);
      });
    }
  }

  // The first blocks that have the same dy share out its columns for the bias's gradient.
  JAX_OPS_DEVICE int bias_columns() const { return N >> plan.bias_bits; }

  // With channels first, a thread keeps to one of those from `first` on.
  JAX_OPS_DEVICE void sum_lines(const char* stage, int first, float& total) const {
    const int sharer = (device::thread_index() << plan.bias_bits) / N,
              sharers = (device::thread_count() << plan.bias_bits) / N;
    const int column = first + device::thread_index() - sharer * bias_columns();
    if (sharer >= sharers) return;
    JAX_OPS_ROLLED
    for (int i = sharer; i < plan.input.windows / kVector; i += sharers) {
      const auto piece = Pack<T, kVector>::load_shared(
          reinterpret_cast<const T*>(stage + device::panel_offset(N, column, i * kVectorBytes)));
      JAX_OPS_UNROLL
      for (int e = 0; e < kVector; ++e) total += piece[e];
    }
  }

  JAX_OPS_DEVICE int square_sharers() const {
    return (device::thread_count() / kWarp << plan.bias_bits) / kSquares;
  }

  // With channels last, a warp keeps to a square's 16 columns, and four lanes share two of them.
  JAX_OPS_DEVICE void sum_squares(const char* stage, int first, float (&totals)[2]) const {
    const int warp = device::from_lane(device::thread_index() / kWarp, 0),
              lane = device::thread_index() % kWarp, sharer = (warp << plan.bias_bits) / kSquares;
    if (sharer >= square_sharers()) return;
    const int column =
        first + 16 * (warp - sharer * (kSquares >> plan.bias_bits)) + (N > 8) * (lane / 16) * 8;
    JAX_OPS_ROLLED
    for (int line = 16 * sharer; line < plan.input.windows; line += 16 * square_sharers()) {
      Pack<T, kVector> piece;
      device::ldmatrix<true>(
          stage + device::panel_offset(plan.input.windows, line + lane % 16, 2 * column),
          piece.words);
      JAX_OPS_UNROLL
      for (int e = 0; e < kVector; ++e) totals[2 * e / kVector] += piece[e];
    }
  }

  JAX_OPS_DEVICE void store_bias(const Tile& at, int64_t first_out, int outs,
                                 const float (&totals)[2]) const {
    float* staged = device::shared<float>();
    const int me = device::thread_index();
    device::sync_block();
    if (transposed()) {
      JAX_OPS_UNROLL
      for (int half = 0; half < 2; ++half) {
        const float total = reduce::sum_lanes(totals[half], 1, 4);
        if (me % 4 == 0) staged[me / kWarp * 16 + 8 * half + me % kWarp / 4] = total;
      }
    } else {
      staged[me] = totals[0];
    }
    device::sync_block();
    if (me >= least(outs, bias_columns())) return;
    const int pitch = transposed() ? most(bias_columns(), 16) : bias_columns(),
              sharers =
                  transposed() ? square_sharers() : (device::thread_count() << plan.bias_bits) / N;
    float total = 0;
    JAX_OPS_ROLLED
    for (int i = 0; i < sharers; ++i) total += staged[i * pitch + me];
    reduce::store_sum(c.sums.of[1], at.split, first_out + me, total);
  }

  // Shared memory turns the rows into the weights' order, taps within channels.
  JAX_OPS_DEVICE void store_weights(Me& me, const Tile& at, int64_t first_out, int outs) const {
    const int rows = plan.input.channels * plan.input.taps, taps = c.taps;
    int places[kTiles][2];
    JAX_OPS_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int row = me.row(i / 2, me.lane / 4 + i % 2 * 8);
      const auto [tap, channel] = plan.channels.divide(row);
      places[i / 2][i % 2] = row < rows ? channel * plan.input.taps + tap : row;
    }
    const reduce::Sums& sums = c.sums.of[0];
    float* staged = device::shared<float>();
    me.drain(
        staged, outs, [&](int tile, int half) { return places[tile][half]; },
        [&](int first) {
          const int columns = least(1 << plan.chunk_bits, outs - first),
                    warps = device::thread_count() / kWarp;
          JAX_OPS_ROLLED
          for (int row = me.lane; row < rows; row += kWarp) {
            const auto [channel, tap] = plan.taps.divide(row);
            if (at.channel + channel >= c.channels || at.tap + tap >= taps) continue;
            const int warp = device::thread_index() / kWarp;
            const int64_t step = warps * c.channels * taps;
            int64_t index = at.split * sums.count + at.tap + tap +
                            ((first_out + first + warp) * c.channels + at.channel + channel) * taps;
            const float* from = staged + warp * plan.column_pitch + row;
            const auto each = [&](auto store) {
              JAX_OPS_ROLLED
              for (int column = warp; column < columns;
                   column += warps, from += warps * plan.column_pitch, index += step) {
                float sum[1];
                read_sums(plan, from, sum);
                store(sum[0]);
              }
            };
            if (sums.type == Type::kF32) {
              each([&](float sum) { store_value(static_cast<float*>(sums.data) + index, sum); });
            } else {
              each([&](float sum) { store_as(sums.data, sums.type, index, sum); });
            }
          }
        });
  }

  JAX_OPS_DEVICE void operator()() const {
    Me me(plan);
    const Tile tile = own_tile();
    const bool sums_dy = c.sums.of[1].data && tile.first_bias < N;
    // Tiles of windows are whole vectors apart, so all have the same skew.
    me.set_offsets([&](int index, int half) {
      return row_offset(me, tile.template skew<T>(c, plan.input), index, half);
    });
    me.clear();
    float bias[2] = {};
    const int count = (plan.items - 1 - tile.split) / unsigned(plan.splits) + 1;
    Pipeline pipeline(plan, count);
    JAX_OPS_ROLLED
    for (int i = 0; i < count; ++i) {
      char* stage = pipeline.next(
          [&](int ahead, char* to, device::Mbarrier& mbarrier) {
            fill_boxes(locate(tile, ahead), to, mbarrier);
          },
          [&](int ahead, char* to) { fill_pieces(locate(tile, ahead), to); });
      if (!kIsHalf<T> && !plan.dy_boxes.rounded)
        bias[0] += round_columns<N>(stage, plan.input.windows / kVector);
      multiply(me, locate(tile, i), stage);
      if (kIsHalf<T> && sums_dy)
        transposed() ? sum_squares(stage, tile.first_bias, bias)
                     : sum_lines(stage, tile.first_bias, bias[0]);
    }
    const int64_t first_out = (tile.instance * c.groups + tile.group) * c.outs + tile.out;
    const int outs = least(N, int(c.outs) - tile.out);
    if (sums_dy) store_bias(tile, first_out + tile.first_bias, outs - tile.first_bias, bias);
    store_weights(me, tile, first_out, outs);
  }
};

}  // namespace jax_ops::dense::multistage
