#pragma once

#include "ops/conv/dense/sm90_specialized/stores.cuh"
#include "ops/conv/dense/sm90_specialized/weights.cuh"

namespace jax_ops::dense::sm90_specialized {

// A row is a window, a warp has adjacent ones, and a step is two terms.
template <int kBytes, int kShape>
struct FpropKernel {
  static constexpr bool kNeedsHopper = true;
  static constexpr TileShape kOwn = kTileShapes[kShape];
  static constexpr int kThreads = kOwn.resident() * kWarpgroupThreads, kMinBlocks = 1;
  static constexpr int N = kOwn.columns, kTiles = kOwn.tiles, kSums = kOwn.sums();
  using Word = std::conditional_t<kBytes == 2, bf16, float>;
  using Sums = float[kTiles][N / 2];

  Plan plan;
  const char* packed;

  struct Item {
    int instance, group, first_column, first_window, last_window;
    int tile;  // of the weights, if they are the instance's own
  };

  // A block's first item, its rank in the cluster, and its stages of each item.
  struct Share {
    int item, rank, first, end;
  };

  JAX_OPS_DEVICE Share own_share() const {
    const auto [item, rank] = plan.cluster.divide(device::block_index());
    return {item, rank, rank * plan.split_stages,
            least((rank + 1) * plan.split_stages, plan.stages)};
  }

  // Neighbouring clusters take the same windows, which they then find in L2.
  JAX_OPS_DEVICE Item locate(int item) const {
    const auto [groups_before, column_tile] = plan.column_tiles.divide(item);
    const auto [window_tiles_before, group] = plan.groups.divide(groups_before);
    const auto [instance, window_tile] = plan.window_tiles.divide(window_tiles_before);
    const int rows = plan.consumers * kTiles * kTileRows;
    return {instance,
            group,
            column_tile * N,
            window_tile * rows,
            least((window_tile + 1) * rows, plan.windows) - 1,
            (instance * plan.groups.divisor() + group) * plan.column_tiles.divisor() + column_tile};
  }

  JAX_OPS_DEVICE WeightTile tile_of(const Item& item, int stage) const {
    return WeightTile::of<kBytes>(plan, item.instance, item.group, item.first_column, stage);
  }

  JAX_OPS_DEVICE int terms_of(const WeightTile& tile) const {
    return least(plan.all_taps - tile.tap, plan.taps) * plan.x.strips.divisor();
  }

  JAX_OPS_DEVICE Span span_of(const Item& item, const WeightTile& tile) const {
    return Span::of<kBytes>(plan.x, item.instance, item.group, tile.channel, item.first_window,
                            item.last_window, tile.tap * plan.dilation - plan.pad);
  }

  JAX_OPS_DEVICE char* x_of(const Ring& ring) const {
    return device::shared<char>() + ring.stage * plan.x.bytes;
  }

  JAX_OPS_DEVICE char* weights_of(const Ring& ring, int own_stage) const {
    return device::shared<char>() + plan.weights_offset +
           (plan.resident ? own_stage : ring.stage) * plan.weights.bytes;
  }

  // For each step, the offsets in x of its first terms, and then of its second.
  JAX_OPS_DEVICE int* table(int half) const {
    return reinterpret_cast<int*>(device::shared<char>() + plan.table_offset) +
           half * plan.table_steps;
  }

  JAX_OPS_DEVICE void fill_table() const {
    JAX_OPS_ROLLED
    for (int term = device::thread_index(); term < 2 * plan.table_steps;
         term += plan.consumers * kWarpgroupThreads) {
      const auto [tap, strip] = plan.x.strips.divide(term);
      table(term & 1)[term >> 1] = tap < plan.taps ? plan.x.offset(tap * plan.dilation, strip) : 0;
    }
  }

  JAX_OPS_DEVICE void fetch_weights(const Ring& ring, const Item& item, int stage, int own_stage,
                                    int terms) const {
    const int tiles = plan.groups.divisor() * plan.column_tiles.divisor(),
              tile = item.tile - (plan.weights.source.instance_stride ? 0 : item.instance * tiles);
    const int bytes = (terms + terms % 2) * N * kVectorBytes;
    ring.full().add_bytes(bytes);
    ring.full().bulk_load(weights_of(ring, own_stage),
                          packed + (tile * plan.stages + stage) * plan.weights.bytes, bytes);
  }

  JAX_OPS_DEVICE void load(Ring& ring) const {
    const Share share = own_share();
    const bool leads =
        device::thread_index() == device::thread_count() - kWarp && plan.packed_bytes;
    if (leads) device::fence_proxy_async();
    Producer<kBytes> producer(ring);
    JAX_OPS_ROLLED
    for (int index = share.item; index < plan.items; index += plan.clusters) {
      const Item item = locate(index);
      JAX_OPS_ROLLED
      for (int stage = share.first; stage < share.end; ++stage) {
        const WeightTile tile = tile_of(item, stage);
        const int terms = terms_of(tile);
        bool is_claimed = false;
        const auto claim = [&] {
          if (is_claimed) return;
          ring.await_empty(), is_claimed = true;
          if (leads && terms > 0 && (!plan.resident || index == share.item))
            fetch_weights(ring, item, stage, stage - share.first, terms);
        };
        if (terms > 0) {
          const Span span = span_of(item, tile);
          kOwn.takes_runs() && plan.x.in_runs ? producer.fill_runs(plan.x, span, x_of(ring), claim)
                                              : producer.fill(plan.x, span, x_of(ring), claim);
        }
        claim(), ring.leave_full();
      }
    }
    device::cp_async_commit(), device::cp_async_wait(0);
    if (plan.cluster.divisor() > 1) device::sync_cluster(), device::sync_cluster();
  }

  template <typename T>
  JAX_OPS_DEVICE void multiply_stage(Sums& sums, const char* x, const int (&rows)[kTiles],
                                     const int* offsets, const char* weights, int terms) const {
    multiply_steps<T, N>(
        sums, (terms + 1) >> 1, weights, [&](int step) { return offsets[step]; },
        [&](bool is_last, int offset, uint32_t (&words)[kTiles][4]) {
          JAX_OPS_UNROLL
          for (int i = 0; i < kTiles; ++i) {
            device::ldmatrix<false>(x + rows[i] + offset, words[i]);
            // The weights of a missing term are zero, but x need not be finite.
            if (is_last && terms & 1) words[i][2] = words[i][3] = 0;
            JAX_OPS_UNROLL
            for (int j = 0; j < 4 && kBytes == 4; ++j)
              words[i][j] = device::round_tf32(words[i][j]);
          }
        });
  }

  // Each warp's sums go to one block of the cluster, which adds them to its own in the order of the
  // ranks. Returns whether that is this one.
  JAX_OPS_DEVICE bool share_sums(Sums& sums, const Ring& ring, int rank) const {
    const auto [seat, owner] = plan.cluster.divide(ring.warp);
    const auto four = [&](int i) { return sums[i / (N / 2)] + i % (N / 2); };
    float* splits = reinterpret_cast<float*>(device::shared<char>() + plan.weights_offset) +
                    seat * plan.cluster.divisor() * kSums * kWarp + 4 * ring.lane;
    device::sync_cluster();
    float* mine = device::in_block(owner, splits + rank * kSums * kWarp);
    JAX_OPS_UNROLL
    for (int i = 0; i < kSums; i += 4)
      if (owner != rank) Pack<float, 4>::of(four(i)).store_shared(mine + i * kWarp);
    device::sync_cluster();
    if (owner != rank) return false;
    JAX_OPS_ROLLED
    for (int split = 0; split < plan.cluster.divisor(); ++split, splits += kSums * kWarp) {
      if (split == rank) continue;
      JAX_OPS_UNROLL
      for (int i = 0; i < kSums; i += 4) {
        const auto more = Pack<float, 4>::load_shared(splits + i * kWarp);
        JAX_OPS_UNROLL
        for (int v = 0; v < 4; ++v) four(i)[v] += more[v];
      }
    }
    return true;
  }

  JAX_OPS_DEVICE void multiply(Ring& ring) const {
    const Share share = own_share();
    const Item item = locate(share.item);
    // The first biases travel together with the weights.
    const WarpStores<Word, N, kTiles> results(plan, ring);
    const auto biases =
        results.fetch_biases(item.instance, item.group, item.first_column, share.rank == 0);
    fill_table();
    if (!plan.packed_bytes) {
      gather_weights<kBytes>(plan, share.end - share.first,
                             [&](int own) { return tile_of(item, share.first + own); });
      device::fence_proxy_async();
    }
    results.set_columns(item.group, item.first_column, biases);
    ring.sync_consumers();
    visit_element<kBytes>(plan.type,
                          [&]<typename T>(T) { multiply_items<T>(ring, share, item.tile); });
  }

  template <typename T>
  JAX_OPS_DEVICE void multiply_items(Ring& ring, const Share& share, int tile) const {
    const WarpStores<T, N, kTiles> results(plan, ring);
    JAX_OPS_ROLLED
    for (int index = share.item; index < plan.items; index += plan.clusters) {
      const Item item = locate(index);
      if (item.tile != tile)
        results.set_columns(
            item.group, item.first_column,
            results.fetch_biases(item.instance, item.group, item.first_column, true));
      tile = item.tile;
      const int first_window = item.first_window + ring.warp * 16 * kTiles;
      // Rows past the last window repeat it.
      int rows[kTiles];
      JAX_OPS_UNROLL
      for (int i = 0; i < kTiles; ++i) {
        const int window = least(first_window + 16 * i + ring.lane % 16, item.last_window);
        rows[i] = device::keep((plan.x.line_of(window) - plan.x.line_of(item.first_window)) *
                               plan.x.line_bytes);
      }
      Sums sums;
      results.start_from_bias(sums);
      JAX_OPS_ROLLED
      for (int stage = share.first; stage < share.end; ++stage) {
        const int terms = terms_of(tile_of(item, stage));
        ring.await_full();
        multiply_stage<T>(sums, x_of(ring), rows, table(ring.lane / 16),
                          weights_of(ring, stage - share.first), terms);
        ring.leave_empty();
      }
      if (plan.cluster.divisor() > 1 && !share_sums(sums, ring, share.rank)) return;
      const ColumnKind* kinds = plan.weights.kinds;
      const int end = item.first_column < kinds[1].first ? kinds[0].end : kinds[1].end;
      if (first_window < plan.windows)
        results.store(sums, item.instance, first_window, least(end - item.first_column, N));
    }
  }

  JAX_OPS_DEVICE void operator()() const {
    Ring ring(plan);
    // Left to itself, nvcc makes the widest tile's a real call, which takes 45% longer.
    ring.divide<kOwn.is_wide()>([&] { load(ring); },
                                [&]() __attribute__((always_inline)) { multiply(ring); });
  }
};

}  // namespace jax_ops::dense::sm90_specialized
