#pragma once

#include "ops/dense/stage.cuh"
#include "ops/dense/team.cuh"
#include "ops/reduce/team.cuh"

namespace jax_ops::dense {

// The reduction runs over windows, and row r is channel r % channels of tap r / channels. The sums
// stay in registers until the block has seen all of its windows.
template <typename T, int kShape>
struct TensorCorrelation {
  static constexpr int kThreads = kShapes[kShape].resident() * kTeamThreads, kMinBlocks = 1;
  static constexpr int N = kShapes[kShape].columns, kTiles = kShapes[kShape].tiles;
  static constexpr int kVector = kVectorOf<T>;
  using Me = Member<T, N, kTiles>;
  using Rows = typename Me::Rows;

  Correlation c;
  CorrelationPlan plan;
  device::BoxMap x_map, dy_map;

  struct Tile : Corner {
    int out, part;
  };

  // Neighbouring blocks take the same windows, which they then find in L2.
  JAX_OPS_DEVICE Tile own_tile() const {
    const auto [channel_tiles_before, tap_tile] = plan.tap_tiles.divide(device::block_index());
    const auto [column_tiles_before, channel_tile] =
        plan.channel_tiles.divide(channel_tiles_before);
    const auto [sets_before, column_tile] = plan.column_tiles.divide(column_tiles_before);
    const auto [groups_before, set] = plan.sets.divide(sets_before);
    const auto [part, group] = plan.groups.divide(groups_before);
    return {{group, 0, set, channel_tile * plan.input.channels, tap_tile * plan.input.taps, 0},
            column_tile * N,
            part};
  }

  // From the end, where the kernel before this one is likely to have left its last data in L2.
  JAX_OPS_DEVICE Tile locate(Tile at, int i) const {
    const auto [row, window_tile] =
        plan.window_tiles.divide(plan.items - 1 - (at.part + i * plan.parts));
    at.row = row, at.window = int64_t{window_tile} * plan.input.windows;
    return at;
  }

  JAX_OPS_DEVICE bool transposed() const { return kIsHalf<T> && c.dy.channels_last(); }

  JAX_OPS_DEVICE int dy_lines() const { return transposed() ? plan.input.windows : N; }

  static JAX_OPS_DEVICE Corner of_dy(const Tile& at) { return {at.group, at.row, at.set, at.out}; }

  JAX_OPS_DEVICE void fill_boxes(const Tile& at, char* stage, device::Arrivals& arrivals) const {
    copy_boxes<T>(arrivals, dy_map, plan.dy_boxes, c, c.dy, of_dy(at), at.window, stage);
    if (plan.input.boxes.count)
      copy_input<T>(arrivals, x_map, c, plan.input, at, stage + plan.columns_bytes);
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
    return kIsHalf<T> && (plan.input.channels_last || plan.input.turned);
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
        device::read_matrices<true>(from + own[0], words);
      });
    } else {
      in_either_order([&](const int (&own)[2], const char* from, uint32_t (&words)[4]) {
        read_elements<T>(from, own, pitch, words);
      });
    }
  }

  // Thread t adds up every (threads / N)-th piece of column t % N.
  JAX_OPS_DEVICE float sum_column(const char* stage) const {
    const int column = device::thread_index() % N, sharers = device::thread_count() / N;
    const int pieces = transposed() ? plan.input.windows : plan.input.windows / kVector;
    const auto at = [&](int line, int byte) {
      return reinterpret_cast<const T*>(stage + device::panel_offset(dy_lines(), line, byte));
    };
    float total = 0;
    if (device::thread_index() >= sharers * N) return total;
    if (transposed()) {
      JAX_OPS_UNROLL_BY_4
      for (int i = device::thread_index() / N; i < pieces; i += sharers)
        total += Pack<T, 1>::load_shared(at(i, 2 * column))[0];
      return total;
    }
    JAX_OPS_ROLLED
    for (int i = device::thread_index() / N; i < pieces; i += sharers) {
      const auto piece = Pack<T, kVector>::load_shared(at(column, i * kVectorBytes));
      JAX_OPS_UNROLL
      for (int e = 0; e < kVector; ++e) total += piece[e];
    }
    return total;
  }

  JAX_OPS_DEVICE void store_bias(const Tile& at, int64_t first_out, int outs, float total) const {
    float* staged = device::shared<float>();
    const int me = device::thread_index();
    device::sync_block();
    staged[me] = total;
    device::sync_block();
    if (me >= outs) return;
    JAX_OPS_ROLLED
    for (int i = 1; i < device::thread_count() / N; ++i) total += staged[i * N + me];
    reduce::store_sum(c.sums.of[1], at.part, first_out + me, total);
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
            const int64_t origin =
                ((first_out + first) * c.channels + at.channel + channel) * taps + at.tap + tap;
            JAX_OPS_ROLLED
            for (int column = device::thread_index() / kWarp; column < columns; column += warps) {
              float sum[1];
              read_sums(plan, staged + column * plan.column_pitch + row, sum);
              reduce::store_sum(c.sums.of[0], at.part,
                                origin + int64_t{column} * (int(c.channels) * taps), sum[0]);
            }
          }
        });
  }

  JAX_OPS_DEVICE void operator()() const {
    Me me(plan);
    const Tile tile = own_tile();
    const bool sums_dy = c.sums.of[1].data && tile.channel == 0 && tile.tap == 0;
    // Tiles of windows are whole vectors apart, so all have the same skew.
    me.set_offsets([&](int index, int half) {
      return row_offset(me, tile.template skew<T>(c, plan.input), index, half);
    });
    me.clear();
    float bias = 0;
    const int count = (plan.items - 1 - tile.part) / unsigned(plan.parts) + 1;
    Pipeline pipeline(plan, count);
    JAX_OPS_ROLLED
    for (int i = 0; i < count; ++i) {
      const char* stage = pipeline.next(
          [&](int ahead, char* to, device::Arrivals& arrivals) {
            fill_boxes(locate(tile, ahead), to, arrivals);
          },
          [&](int ahead, char* to) { fill_pieces(locate(tile, ahead), to); });
      multiply(me, locate(tile, i), stage);
      if (sums_dy) bias += sum_column(stage);
    }
    const int64_t first_out = (tile.group * c.sets + tile.set) * c.outs + tile.out;
    const int outs = least(N, int(c.outs) - tile.out);
    if (sums_dy) store_bias(tile, first_out, outs, bias);
    store_weights(me, tile, first_out, outs);
  }
};

}  // namespace jax_ops::dense
