// The warpgroups that multiply tiles by the weights.
#pragma once

#include "ops/conv/dense/sm90_resident_tf32/tile.cuh"

namespace jax_ops::dense::sm90_resident_tf32 {

template <int N, bool kLast, bool kFused>
struct FpropWarpgroup {
  using Reader = StageReader<!kLast, kLast>;
  // So many columns leave through shared memory at a time.
  static constexpr int kSide = least(N, kTileRows);

  const Plan& plan;
  const Block& block;
  int warpgroup;
  int me = device::thread_index() % kWarpgroupThreads;
  Reader reader{plan.pitch, me / kWarp * 16, me % kWarp};
  float sums[1][N / 2];

  JAX_OPS_DEVICE void sync() const { device::sync_some(warpgroup, kWarpgroupThreads); }

  JAX_OPS_DEVICE float* staged() const {
    return shared_at<float>(plan.results_offset) + warpgroup * kTileRows * kStagedPitch;
  }

  JAX_OPS_DEVICE void start() {
    const float* biases = shared_at<float>(plan.biases_offset) + me % 4 * 2;
    JAX_OPS_UNROLL
    for (int j = 0; j < N / 8; ++j) {
      const auto pair = Pack<float, 2>::load_shared(biases + 8 * j);
      JAX_OPS_UNROLL
      for (int i = 0; i < 4; ++i) sums[0][4 * j + i] = pair[i % 2];
    }
  }

  // In place, since no other warpgroup reads the stage and every tap reads it again.
  JAX_OPS_DEVICE void activate_stage(float* stage) const {
    constexpr int kBatch = 3, kStep = kWarpgroupThreads * kQuad;
    const int end = plan.lines * plan.pitch;
    JAX_OPS_ROLLED
    for (int first = me * kQuad; first < end; first += kBatch * kStep) {
      Quad quads[kBatch] = {};
      JAX_OPS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kStep < end) quads[i] = Quad::load_shared(stage + first + i * kStep);
      }
      activate(plan.fprop.prologue.kind, plan.fprop.prologue.slope, quads);
      JAX_OPS_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kStep < end) quads[i].store_shared(stage + first + i * kStep);
      }
    }
    device::fence_proxy_async();
    sync();
  }

  // A wait cannot tell a stage's next lap from its last. So a warpgroup passes a baton on once it
  // has seen all of its stages arrive, and the next warpgroup looks for its own only then.
  template <int kBatches>
  JAX_OPS_DEVICE void multiply(int turn) {
    Ring ring(plan, turn);
    const char* weights = shared_at(plan.weights_offset);
    JAX_OPS_ROLLED
    for (int left = plan.stages, tap = 0; left > 0; --left, ring.leave_empty()) {
      ring.await_full();
      if (left == 1 && plan.warpgroups > 1) baton((warpgroup + 1) % kConsumers).arrive();
      const float* stage = ring.data();
      if (kFused && plan.fprop.prologue) activate_stage(ring.data());
      JAX_OPS_ROLLED
      for (const int end = tap + plan.stage_taps; tap < end; ++tap, weights += plan.unit_bytes) {
        const float* unit =
            stage + ((plan.first_offset + tap * plan.tap_offset) & plan.offset_mask);
        JAX_OPS_UNROLL
        for (int batch = 0; batch < kBatches; ++batch) {
          Rows rows;
          reader.read(unit, batch, rows), round_rows(rows);
          device::wgmma_async<float, N, false>(sums, rows, weights, N + 1,
                                               batch * kBatchTerms / kStepTerms);
        }
        device::wgmma_wait<0>(sums);
      }
      if (tap == plan.taps.divisor()) tap = 0;
    }
  }

  JAX_OPS_DEVICE device::Mbarrier& baton(int runner) const {
    return Ring::mbarrier(plan, Ring::kBatons + runner);
  }

  // Lays the sums of kSide columns out in the result's order.
  JAX_OPS_DEVICE void put(const float* side) const {
    const int row = me / kWarp * 16 + me % kWarp / 4, column = me % 4 * 2;
    if constexpr (kLast) {
      float* to = staged() + row * kStagedPitch + column;
      JAX_OPS_UNROLL
      for (int i = 0; i < kSide / 4; ++i)
        Pack<float, 2>::of(side + 2 * i).store_shared(to + i % 2 * 8 * kStagedPitch + i / 2 * 8);
    } else {
      float* to = staged() + column * kStagedPitch + row;
      JAX_OPS_UNROLL
      for (int i = 0; i < kSide / 2; ++i)
        to[(i / 4 * 8 + i % 2) * kStagedPitch + i / 2 % 2 * 8] = side[i];
    }
  }

  // A thread takes V elements of every few lines.
  template <int V>
  JAX_OPS_DEVICE void store(const Tile& tile, int first_out) const {
    constexpr int kAbreast = kTileRows / V, kStep = kWarpgroupThreads / kAbreast;
    const Fprop& p = plan.fprop;
    const int outs = least(int(p.outs) - first_out, +kSide),
              windows = least(int(p.count) - tile.window, +kTileRows);
    const int lines = kLast ? windows : outs, first = me / kAbreast, element = me % kAbreast * V;
    if (element >= (kLast ? outs : windows)) return;
    const int64_t stride = kLast ? p.y.position_stride : p.y.channel_stride;
    int64_t offset =
        p.y.offset(block.instance, tile.row, block.group * p.outs + first_out, tile.window) +
        first * stride + element;
    const float* from = staged() + first * kStagedPitch + element;
    if (p.epilogue.is_bare()) {
      float* to = static_cast<float*>(p.y.data) + offset;
      JAX_OPS_ROLLED
      for (int line = first; line < lines; line += 4 * kStep) {
        Pack<float, V> packs[4];
        JAX_OPS_UNROLL
        for (int i = 0; i < 4; ++i, from += kStep * kStagedPitch)
          packs[i] = Pack<float, V>::load_shared(from);
        JAX_OPS_UNROLL
        for (int i = 0; i < 4; ++i, to += kStep * stride)
          packs[i].store_if(line + i * kStep < lines, to);
      }
      return;
    }
    JAX_OPS_ROLLED
    for (int line = first; line < lines; line += kStep) {
      const auto pack = Pack<float, V>::load_shared(from);
      float values[V];
      JAX_OPS_UNROLL
      for (int i = 0; i < V; ++i) values[i] = pack[i];
      finish<V>(p.epilogue, values, pack_at<float, V>(offset), p.y.data, p.preactivation);
      from += kStep * kStagedPitch, offset += kStep * stride;
    }
  }

  // When fused, each thread has kOwn vectors of a side, and all their sources travel at once.
  static constexpr int kOwn = kSide * kTileRows / kQuad / kWarpgroupThreads;
  using Loaded = SourceValues<Packs<float, kQuad, kOwn>>;

  // Calls visit(i, whether it exists, its offset in y, its offset in `staged`).
  template <typename Visit>
  JAX_OPS_DEVICE void each_vector(const Tile& tile, int first_out, Visit visit) const {
    constexpr int kAbreast = (kLast ? kSide : kTileRows) / kQuad,
                  kStep = kWarpgroupThreads / kAbreast;
    const Fprop& p = plan.fprop;
    const int outs = int(p.outs) - first_out, windows = int(p.count) - tile.window;
    const int first = me / kAbreast, element = me % kAbreast * kQuad;
    const int lines = element >= (kLast ? outs : windows) ? 0 : kLast ? windows : outs;
    const int64_t stride = kLast ? p.y.position_stride : p.y.channel_stride;
    int64_t offset =
        p.y.offset(block.instance, tile.row, block.group * p.outs + first_out, tile.window) +
        first * stride + element;
    JAX_OPS_UNROLL
    for (int i = 0, line = first; i < kOwn; ++i, line += kStep, offset += kStep * stride)
      visit(i, line < lines, offset, line * kStagedPitch + element);
  }

  JAX_OPS_DEVICE Loaded load_side(const Tile& tile, int first_out) const {
    Loaded loaded;
    each_vector(tile, first_out, [&](int i, bool exists, int64_t offset, int) {
      load_sources(plan.fprop.sources, offset, exists, loaded.factors.of[i], loaded.residual.of[i]);
    });
    return loaded;
  }

  JAX_OPS_DEVICE void store_fused(const Tile& tile, int first_out, const Loaded& loaded) const {
    const Fprop& p = plan.fprop;
    float values[kOwn * kQuad];
    each_vector(tile, first_out, [&](int i, bool, int64_t, int place) {
      const Quad quad = Quad::load_shared(staged() + place);
      JAX_OPS_UNROLL
      for (int e = 0; e < kQuad; ++e) values[i * kQuad + e] = quad[e];
    });
    const auto store = from_registers<float, kQuad>([&](float* array, auto visit) {
      each_vector(tile, first_out, [&](int i, bool exists, int64_t offset, int) {
        visit(i, exists, array + offset);
      });
    });
    finish<kOwn * kQuad>(p.epilogue, p.sources, loaded, values, store, p.y.data, p.preactivation);
  }

  JAX_OPS_DEVICE void work() {
    int parity = warpgroup == 0;
    JAX_OPS_ROLLED
    for (int turn = warpgroup; turn < block.tiles; turn += plan.warpgroups, parity ^= 1) {
      Loaded loaded;
      if constexpr (kFused && N == kSide)
        loaded = load_side(Tile(plan, block, turn), block.first_column);
      start();
      if (plan.warpgroups > 1) baton(warpgroup).await(parity);
      plan.height == kBatchTerms ? multiply<1>(turn) : multiply<2>(turn);
      const Tile tile(plan, block, turn);
      JAX_OPS_UNROLL
      for (int column = 0; column < N; column += kSide) {
        const int first_out = block.first_column + column;
        sync(), put(sums[0] + column / 2);
        if constexpr (kFused && N > kSide) loaded = load_side(tile, first_out);
        sync();
        if constexpr (kFused) {
          store_fused(tile, first_out, loaded);
        } else {
          plan.whole_vectors ? store<kQuad>(tile, first_out) : store<1>(tile, first_out);
        }
      }
    }
  }
};

}  // namespace jax_ops::dense::sm90_resident_tf32
