#pragma once

#include "ops/conv/dense/multistage/stores.cuh"

namespace jax_ops::dense::multistage {

// A stage holds each position of x once, and every tap reads it again at its own offset.
template <typename T, int kShape>
struct FpropKernel {
  static constexpr int kThreads =
                           kShapes[kShape].resident(device::kBuildsHopper) * kWarpgroupThreads,
                       kMinBlocks = 1;
  static constexpr int N = kShapes[kShape].columns, kTiles = kShapes[kShape].tiles;
  using Me = Member<T, N, kTiles>;
  static constexpr int kSourceBatch = device::kBuildsHopper && kShapes[kShape].is_wide() ? 3 : 1;

  Fprop p;
  FpropPlan plan;
  char* packed;
  bool bulk_weights;
  device::TensorMap x_map;

  struct Stage : Corner {
    int column_tile, index;
  };

  // Neighbouring blocks take the same windows, which they then find in L2.
  JAX_OPS_DEVICE Stage locate(int i) const {
    const auto [first_item, split] = plan.splits.divide(device::block_index());
    const auto [turn, index] = plan.stages.divide(i + split * plan.split_stages);
    const auto [channel_tile, tap_tile] = plan.tap_tiles.divide(index);
    const auto [groups_before, column_tile] =
        plan.column_tiles.divide(turn * int(plan.grid.blocks) + first_item);
    const auto [window_tiles_before, group] = plan.groups.divide(groups_before);
    const auto [rows_before, window_tile] = plan.window_tiles.divide(window_tiles_before);
    const auto [instance, row] = plan.batch.divide(rows_before);
    return {{instance, row, group, channel_tile * plan.channels, tap_tile * plan.taps,
             int64_t{window_tile} * plan.advance},
            column_tile,
            index};
  }

  JAX_OPS_DEVICE const char* packed_weights(const Stage& at) const {
    const int group =
        (p.weight.instance_stride ? at.instance : 0) * plan.groups.divisor() + at.group;
    const int tile = group * plan.column_tiles.divisor() + at.column_tile;
    return packed + (tile * plan.stages.divisor() + at.index) * plan.columns_bytes;
  }

  JAX_OPS_DEVICE void copy_unfolded(const Corner& at, char* to) const {
    const T* x =
        static_cast<const T*>(p.x.data) + p.x.offset(at.instance, at.row, at.group * p.channels, 0);
    const int64_t start = at.position(p);
    copy_pieces<sizeof(T)>(plan.input.copy, [&](int line, int window) {
      const auto [channel, tap] = plan.terms.divide(at.channel + line);
      const int64_t position =
          start + int64_t{window} * int(p.stride) + int64_t{tap} * int(p.dilation);
      return Piece{to + line * plan.input.pitch + window * int{sizeof(T)},
                   x + channel * p.x.channel_stride + position * int(p.x.position_stride),
                   channel < int(p.channels) && uint64_t(position) < uint64_t(p.x.length)};
    });
  }

  JAX_OPS_DEVICE void fill_boxes(const Stage& at, char* stage, device::Mbarrier& mbarrier) const {
    if (plan.input.boxes.count)
      copy_input<T>(mbarrier, x_map, p, plan.input, at, stage + plan.columns_bytes);
    if (bulk_weights) mbarrier.bulk_load(stage, packed_weights(at), plan.columns_bytes);
  }

  JAX_OPS_DEVICE void fill_pieces(const Stage& at, char* stage) const {
    if (!plan.packed_bytes) {
      copy_weights<T, N>(p, plan, at, at.column_tile * N, stage);
    } else if (!bulk_weights) {
      const char* from = packed_weights(at);
      JAX_OPS_ROLLED
      for (int byte = device::thread_index_anew() * kVectorBytes; byte < plan.columns_bytes;
           byte += device::thread_count() * kVectorBytes) {
        device::cp_async<kVectorBytes>(stage + byte, from + byte, true);
      }
    }
    if (plan.input.boxes.count) return;
    char* to = stage + plan.columns_bytes;
    plan.unfolded && !plan.overlaid ? copy_unfolded(at, to)
                                    : copy_input<T, Me::kSpareVectors>(p, plan.input, at, to);
  }

  JAX_OPS_DEVICE void multiply(Me& me, const Corner& at, bool busy, bool is_short,
                               const char* stage) const {
    const InputPlan& input = plan.input;
    const char* x = readable_input<T>(plan, stage);
    const int taps = least(plan.taps, int(p.taps) - at.tap), per_tap = plan.steps_of_tap.divisor();
    const int skipped = is_short && at.tap == 0 ? per_tap : 0;
    Range steps = me.share(busy ? taps * per_tap - skipped : 0);
    steps.first += skipped;
    const auto [first_tap, first_step] = plan.steps_of_tap.divide(steps.first);
    const int pitch = input.channel_bytes, next_tap = input.tap_bytes - per_tap * Me::kStep * pitch;
    int offset = at.skew<T>(p, input) * input.position_bytes + first_tap * input.tap_bytes +
                 first_step * Me::kStep * pitch,
        left = per_tap - first_step;
    const auto run = [&](auto read_tile, auto trim, int whole) {
      me.template multiply<false>(
          steps, stage, N,
          [&](int, typename Me::Rows& rows) {
            JAX_OPS_UNROLL
            for (int tile = 0; tile < kTiles; ++tile)
              read_tile(me.offsets[tile], x + offset, rows[tile]);
            offset += Me::kStep * pitch;
            if (--left == 0) left = per_tap, offset += next_tap;
          },
          trim, whole);
    };
    if (kIsHalf<T> && input.gap_bits != kNoGaps) {
      const int skew = at.skew<T>(p, input);
      me.template multiply<false>(
          steps, stage, N,
          [&](int step, typename Me::Rows& rows) {
            const auto [tap, within] = plan.steps_of_tap.divide(step);
            const int position = skew + tap * input.tap_positions;
            const char* from = x + position * input.position_bytes + input.gaps_before(position) +
                               within * kStepBytes;
            JAX_OPS_UNROLL
            for (int tile = 0; tile < kTiles; ++tile)
              device::ldmatrix<false>(from + me.offsets[tile][0], rows[tile]);
          },
          [](int, auto&) {}, INT32_MAX);
    } else if (reads_matrices()) {
      run([&](const int (&own)[2], const char* from,
              uint32_t (&words)[4]) { device::ldmatrix<false>(from + own[0], words); },
          [](int, auto&) {}, INT32_MAX);
    } else {
      // Past the last overlaid tap the weights are zero, but x need not be finite.
      const int terms = plan.overlaid ? int(p.taps) : INT32_MAX;
      run([&](const int (&own)[2], const char* from,
              uint32_t (&words)[4]) { read_elements<T>(from, own, pitch, words); },
          [&](int step, typename Me::Rows& rows) {
            if (plan.overlaid) me.keep_first(terms - step * Me::kStep, rows);
          },
          terms / Me::kStep);
    }
  }

  JAX_OPS_DEVICE bool reads_matrices() const {
    return plan.input.channels_last || (kIsHalf<T> && plan.input.transposed);
  }

  // Rows past the last window repeat it.
  JAX_OPS_DEVICE int row_offset(const Me& me, int tile, int half) const {
    const InputPlan& input = plan.input;
    const bool matrices = reads_matrices();
    const int row =
        least(me.row(tile, matrices ? me.lane % 16 : me.lane / 4 + 8 * half), input.windows - 1);
    return row * input.window_bytes + (matrices ? me.lane / 16 * kVectorBytes
                                                : me.lane % 4 * Me::kPerWord * input.channel_bytes);
  }

  // Whether this block is the last to finish its part of the item, and now has the sums of all.
  JAX_OPS_DEVICE bool reduce_splits(Me& me) const {
    const auto [item, split] = plan.splits.divide(device::block_index());
    char* counters = packed + plan.packed_bytes;
    return me.reduce_splits(reinterpret_cast<int*>(counters) + item,
                            reinterpret_cast<float*>(counters + kCounterBytes), split,
                            plan.splits.divisor());
  }

  JAX_OPS_DEVICE void operator()() const {
    const Stores<T, N, kSourceBatch> results{p, plan};
    const bool shares = plan.splits.divisor() > 1;
    const int stages =
        least(plan.split_stages,
              plan.stages.divisor() -
                  plan.splits.divide(device::block_index()).remainder * plan.split_stages);
    const int count =
        shares ? stages
               : (plan.blocks.quotient(plan.items - 1 - device::block_index()) + 1) * stages;
    Pipeline pipeline(plan, count);
    Me me(plan);
    me.set_offsets([&](int tile, int half) { return row_offset(me, tile, half); });
    JAX_OPS_ROLLED
    for (int i = 0; i < count; i += stages) {
      Stage item = locate(i);
      const int first_column = item.column_tile * N;
      const bool is_short = first_column >= plan.kinds[1].first;
      const int columns =
          least(N, (is_short ? plan.kinds[1].end : plan.kinds[0].end) - first_column);
      float bias = results.fetch_bias(item, first_column);
      const bool busy =
          (me.first_row & -kTileRows) < p.count + (plan.rows - plan.advance) - item.window;
      Corner at = item;
      char* stage;
      int index = item.index;
      me.clear();
      JAX_OPS_ROLLED
      do {
        stage = pipeline.next(
            [&](int ahead, char* to, device::Mbarrier& mbarrier) {
              fill_boxes(locate(ahead), to, mbarrier);
            },
            [&](int ahead, char* to) { fill_pieces(locate(ahead), to); });
        if (!kIsHalf<T> && !plan.packed_bytes)
          round_columns<N>(stage, plan.columns_bytes / (N * kVectorBytes));
        at.tap = plan.tap_tiles.divide(index).remainder * plan.taps;
        multiply(me, at, busy, is_short, stage);
      } while (++index < item.index + stages);
      if (!JAX_OPS_LIKELY(!shares) && !reduce_splits(me)) return;
      // Without Hopper, no registers are left to keep these through the stages.
      if constexpr (!device::kBuildsHopper)
        item = locate(device::keep(i)), bias = results.fetch_bias(item, first_column);
      results.prepare(item, first_column, bias);
      float* staged = reinterpret_cast<float*>(stage);
      me.drain(
          staged, columns, [&](int tile, int half) { return me.row(tile, me.lane / 4 + 8 * half); },
          [&](int first) {
            N == 8 && p.fold ? results.store_folded(staged, item)
                             : results.store(staged, first, columns);
          });
    }
  }
};

}  // namespace jax_ops::dense::multistage
