#pragma once

#include "ops/conv/dense/sm90_specialized/producer.cuh"

namespace jax_ops::dense::sm90_specialized {

// For 16-bit types. Eight rows are a term, with taps within strips, and a step is 16 windows. Past
// the last window both x and dy are zeros.
template <int kShape>
struct WgradKernel {
  static constexpr bool kNeedsHopper = true;
  static constexpr TileShape kOwn = kTileShapes[kShape];
  static constexpr int kThreads = kOwn.resident() * kWarpgroupThreads, kMinBlocks = 1;
  static constexpr int N = kOwn.columns, kTiles = kOwn.tiles;
  // For the bias, a warp sums up to this many times 16 columns of dy.
  static constexpr int kSquares = (N + 63) / 64;
  using Sums = float[kTiles][N / 2];
  using Totals = float[kSquares][4];

  WgradPlan plan;

  struct Tile {
    int instance, group, out, channel, tap, split, rank;
  };

  // Neighbouring clusters take the same windows, which they then find in L2.
  JAX_OPS_DEVICE Tile own_tile() const {
    const auto [tap_tiles_before, rank] = plan.cluster.divide(device::block_index());
    const auto [channel_tiles_before, tap_tile] = plan.tap_tiles.divide(tap_tiles_before);
    const auto [column_tiles_before, channel_tile] =
        plan.channel_tiles.divide(channel_tiles_before);
    const auto [groups_before, column_tile] = plan.column_tiles.divide(column_tiles_before);
    const auto [instances_before, group] = plan.groups.divide(groups_before);
    const auto [split, instance] = plan.instances.divide(instances_before);
    return {instance, group, column_tile * N, channel_tile * channels(), tap_tile * plan.taps,
            split,    rank};
  }

  JAX_OPS_DEVICE int channels() const { return 8 * plan.x.strips.divisor(); }
  JAX_OPS_DEVICE int rows() const { return channels() * plan.taps; }
  JAX_OPS_DEVICE bool sums_dy(const Tile& tile) const {
    return plan.sums.of[1].data && tile.channel == 0 && tile.tap == 0;
  }

  // From the end, where the kernel before this one is likely to have left its last data in L2.
  JAX_OPS_DEVICE int first_stage(const Tile& tile) const {
    return plan.stages - 1 - (tile.split * plan.cluster.divisor() + tile.rank);
  }

  JAX_OPS_DEVICE int steps_of(int stage) const {
    return (least(plan.windows - stage * plan.stage_windows, plan.stage_windows) + 15) >> 4;
  }

  JAX_OPS_DEVICE char* x_of(const Ring& ring) const {
    return device::shared<char>() + ring.stage * (plan.x.bytes + plan.dy.bytes);
  }

  JAX_OPS_DEVICE Span span_of(const Tile& tile, int stage, bool of_dy) const {
    const int first = stage * plan.stage_windows;
    return Span::of<2>(of_dy ? plan.dy : plan.x, tile.instance, tile.group,
                       of_dy ? tile.out : tile.channel, first, first + 16 * steps_of(stage) - 1,
                       of_dy ? 0 : tile.tap * plan.dilation - plan.pad);
  }

  JAX_OPS_DEVICE void load(Ring& ring, const Tile& tile) const {
    Producer<2> producer(ring);
    JAX_OPS_ROLLED
    for (int stage = first_stage(tile); stage >= 0; stage -= plan.blocks) {
      ring.await_empty();
      JAX_OPS_ROLLED
      for (int of_dy = 0; of_dy < 2; ++of_dy) {
        const SlotPlan& slots = of_dy ? plan.dy : plan.x;
        producer.fill(slots, span_of(tile, stage, of_dy), x_of(ring) + of_dy * plan.x.bytes);
      }
      ring.leave_full();
    }
    device::cp_async_commit(), device::cp_async_wait(0);
  }

  template <typename T>
  JAX_OPS_DEVICE void multiply_stage(Sums& sums, const Ring& ring, const int (&terms)[kTiles],
                                     int stage) const {
    const int first = stage * plan.stage_windows, own = first + ring.lane % 8 + ring.lane / 16 * 8;
    const char *x = x_of(ring) - plan.x.line_of(first) * plan.x.line_bytes,
               *dy = x_of(ring) + plan.x.bytes;
    multiply_steps<T, N, true>(
        sums, steps_of(stage), dy, plan.dy.strip_bytes / kVectorBytes,
        [&](int step) { return plan.x.line_of(own + 16 * step) * plan.x.line_bytes; },
        [&](bool, int offset, uint32_t (&words)[kTiles][4]) {
          JAX_OPS_UNROLL
          for (int i = 0; i < kTiles; ++i) device::ldmatrix<true>(x + offset + terms[i], words[i]);
        });
  }

  JAX_OPS_DEVICE int square_of(const Ring& ring, int i) const {
    return 16 * (ring.warp + i * ring.consumer_warps());
  }

  template <typename T>
  JAX_OPS_DEVICE void sum_dy(Totals& totals, const Ring& ring, int stage) const {
    JAX_OPS_UNROLL
    for (int i = 0; i < kSquares; ++i) {
      if (square_of(ring, i) >= N) break;
      const char* dy = x_of(ring) + plan.x.bytes +
                       (square_of(ring, i) / 8 + ring.lane / 8 % 2) * plan.dy.strip_bytes +
                       (ring.lane % 8 + ring.lane / 16 * 8) * kVectorBytes;
      JAX_OPS_UNROLL_BY_4
      for (int step = 0; step < steps_of(stage); ++step) {
        uint32_t words[4];
        device::ldmatrix<true>(dy + step * 16 * kVectorBytes, words);
        device::add_rows<T>(totals[i], words);
      }
    }
  }

  JAX_OPS_DEVICE int term_of(const Ring& ring, int tile, int half) const {
    return 2 * (ring.warp * kTiles + tile) + half;
  }

  JAX_OPS_DEVICE void stage_sums(const Sums& sums, const Totals& totals, const Ring& ring) const {
    JAX_OPS_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) {
      const auto [strip, tap] = plan.tile_taps.divide(term_of(ring, i / 2, i % 2));
      if (strip >= plan.x.strips.divisor()) continue;
      float* to = device::shared<float>() + ring.lane % 4 * 2 * plan.column_pitch +
                  (8 * strip + ring.lane / 4) * plan.taps + tap;
      JAX_OPS_UNROLL
      for (int j = 0; j < N / 4; ++j)
        to[(j / 2 * 8 + j % 2) * plan.column_pitch] = sums[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2];
    }
    JAX_OPS_UNROLL
    for (int i = 0; i < 2 * kSquares; ++i) {
      const int column = square_of(ring, i / 2) + i % 2 * 8 + ring.lane / 4;
      if (column < N && ring.lane % 4 == 0)
        device::shared<float>()[column * plan.column_pitch + rows()] = totals[i / 2][i % 2 * 2];
    }
  }

  JAX_OPS_DEVICE void multiply(Ring& ring, const Tile& tile) const {
    // Terms past the last repeat the first.
    int terms[kTiles];
    JAX_OPS_UNROLL
    for (int i = 0; i < kTiles; ++i) {
      const auto [strip, tap] = plan.tile_taps.divide(term_of(ring, i, ring.lane / 8 % 2));
      terms[i] = device::keep(
          strip < plan.x.strips.divisor() ? plan.x.offset(tap * plan.dilation, strip) : 0);
    }
    Sums sums = {};
    Totals totals = {};
    visit_element<2>(plan.type, [&]<typename T>(T) {
      JAX_OPS_ROLLED
      for (int stage = first_stage(tile); stage >= 0; stage -= plan.blocks) {
        ring.await_full();
        device::fence_proxy_async();
        multiply_stage<T>(sums, ring, terms, stage);
        if (sums_dy(tile)) sum_dy<T>(totals, ring, stage);
        ring.leave_empty();
      }
    });
    ring.sync_consumers();
    stage_sums(sums, totals, ring);
  }

  // Adds a row's columns over the cluster, in the order of the ranks.
  template <typename T>
  JAX_OPS_DEVICE void store_row(const float* from, T* to, int64_t stride, int columns) const {
    constexpr int kFew = 8;
    JAX_OPS_ROLLED
    for (; columns > 0; columns -= kFew, from += kFew * plan.column_pitch) {
      float totals[kFew] = {};
      const auto add = [&](const float* split) {
        JAX_OPS_UNROLL
        for (int i = 0; i < kFew; ++i) totals[i] += split[i * plan.column_pitch];
      };
      const int ranks = plan.cluster.divisor();
      if (ranks == 1) add(from);
      JAX_OPS_ROLLED
      for (int rank = 0; rank + 1 < ranks; rank += 2)
        add(device::in_block(rank, from)), add(device::in_block(rank + 1, from));
      JAX_OPS_UNROLL
      for (int i = 0; i < kFew; ++i, to += stride)
        Pack<T, 1>::of(totals + i).store_if(i < columns, to);
    }
  }

  // The cluster's warps share out lines of 32 rows, and slices of their columns.
  JAX_OPS_DEVICE void store(const Ring& ring, const Tile& tile) const {
    const int outs = least(N, plan.outs - tile.out), ranks = plan.cluster.divisor();
    const int64_t first_out =
        (int64_t{tile.instance} * plan.groups.divisor() + tile.group) * plan.outs + tile.out;
    JAX_OPS_ROLLED
    for (int task = ring.warp * ranks + tile.rank;;
         task += device::thread_count() / kWarp * ranks) {
      const auto [line, slice] = plan.slices.divide(task);
      const int row = line * kWarp + ring.lane, first = slice * plan.slice_columns;
      if (row > rows()) break;
      const auto [channel, tap] = plan.tile_taps.divide(row);
      const bool is_bias = row == rows();
      if (is_bias ? !sums_dy(tile)
                  : tile.channel + channel >= plan.x.channels || tile.tap + tap >= plan.all_taps)
        continue;
      const reduce::Sums& sums = plan.sums.of[is_bias];
      const int stride = is_bias ? 1 : plan.x.channels * plan.all_taps;
      const int64_t index =
          tile.split * sums.count + (first_out + first) * stride +
          (is_bias ? 0 : (tile.channel + channel) * plan.all_taps + tile.tap + tap);
      const auto write = [&]<typename T>(T) {
        store_row(device::shared<float>() + first * plan.column_pitch + row,
                  static_cast<T*>(sums.data) + index, stride,
                  least(outs - first, plan.slice_columns));
      };
      sums.type == Type::kF32 ? write(float{}) : visit_element<2>(sums.type, write);
    }
  }

  JAX_OPS_DEVICE void operator()() const {
    Ring ring(plan);
    const Tile tile = own_tile();
    ring.divide<kOwn.is_wide(), true>([&] { load(ring, tile); }, [&] { multiply(ring, tile); });
    const bool shares = plan.cluster.divisor() > 1;
    shares ? device::sync_cluster() : device::sync_block();
    store(ring, tile);
    if (shares) device::sync_cluster();
  }
};

}  // namespace jax_ops::dense::sm90_specialized
