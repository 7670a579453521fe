// The relay kernel's teams that multiply tiles by the weights.
#pragma once

#include "device/activation.cuh"
#include "ops/dense/relay_tile.cuh"

namespace jax_ops::dense {

template <int N, bool kLast>
struct RelayProductTeam {
  using Reader = RelayReader<!kLast, kLast>;
  // So many columns leave through shared memory at a time.
  static constexpr int kSide = least(N, kTileRows);

  const RelayPlan& plan;
  const RelayBlock& block;
  int team;
  int me = device::thread_index() % kTeamThreads;
  Reader reader{plan.pitch, me / kWarp * 16, me % kWarp};
  float sums[1][N / 2];

  JAX_OPS_DEVICE void sync() const { device::sync_some(team, kTeamThreads); }

  JAX_OPS_DEVICE float* staged() const {
    return shared_at<float>(plan.results_offset) + team * kTileRows * kRelayResultPitch;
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

  // A wait cannot tell a stage's next lap from its last. So a team passes a baton on once it has
  // seen all of its stages arrive, and the next team looks for its own only then.
  template <int kBatches>
  JAX_OPS_DEVICE void multiply(int turn) {
    RelayRing ring(plan, turn);
    const char* weights = shared_at(plan.weights_offset);
    JAX_OPS_ROLLED
    for (int left = plan.stages, tap = 0; left > 0; --left, ring.leave_empty()) {
      ring.await_full();
      if (left == 1 && plan.teams > 1) baton((team + 1) % kRelayTeams).arrive();
      const float* stage = ring.stage();
      JAX_OPS_ROLLED
      for (const int end = tap + plan.stage_taps; tap < end; ++tap, weights += plan.unit_bytes) {
        const float* unit =
            stage + ((plan.first_offset + tap * plan.tap_offset) & plan.offset_mask);
        JAX_OPS_UNROLL
        for (int batch = 0; batch < kBatches; ++batch) {
          RelayRows rows;
          reader.read(unit, batch, rows), round_rows(rows);
          device::start_product<float, N, false>(sums, rows, weights, N + 1,
                                                 batch * kRelayBatch / kRelayStep);
        }
        device::await_products<0>(sums);
      }
      if (tap == plan.taps.divisor()) tap = 0;
    }
  }

  JAX_OPS_DEVICE device::Arrivals& baton(int runner) const {
    return RelayRing::arrivals(plan, RelayRing::kBatons + runner);
  }

  // Lays the sums of kSide columns out in the result's order.
  JAX_OPS_DEVICE void put(const float* side) const {
    const int row = me / kWarp * 16 + me % kWarp / 4, column = me % 4 * 2;
    if constexpr (kLast) {
      float* to = staged() + row * kRelayResultPitch + column;
      JAX_OPS_UNROLL
      for (int i = 0; i < kSide / 4; ++i)
        Pack<float, 2>::of(side + 2 * i)
            .store_shared(to + i % 2 * 8 * kRelayResultPitch + i / 2 * 8);
    } else {
      float* to = staged() + column * kRelayResultPitch + row;
      JAX_OPS_UNROLL
      for (int i = 0; i < kSide / 2; ++i)
        to[(i / 4 * 8 + i % 2) * kRelayResultPitch + i / 2 % 2 * 8] = side[i];
    }
  }

  // A thread takes V elements of every few lines.
  template <int V>
  JAX_OPS_DEVICE void store(const RelayTile& tile, int first_out) const {
    constexpr int kAbreast = kTileRows / V, kStep = kTeamThreads / kAbreast;
    const Product& p = plan.product;
    const int outs = least(int(p.outs) - first_out, +kSide),
              windows = least(int(p.count) - tile.window, +kTileRows);
    const int lines = kLast ? windows : outs, first = me / kAbreast, element = me % kAbreast * V;
    if (element >= (kLast ? outs : windows)) return;
    const int64_t stride = kLast ? p.y.position_stride : p.y.channel_stride;
    int64_t offset =
        p.y.offset(block.group, tile.row, block.set * p.outs + first_out, tile.window) +
        first * stride + element;
    const float* from = staged() + first * kRelayResultPitch + element;
    if (p.activation.kind == Activation::kNone) {
      float* to = static_cast<float*>(p.y.data) + offset;
      JAX_OPS_ROLLED
      for (int line = first; line < lines; line += 4 * kStep) {
        Pack<float, V> packs[4];
        JAX_OPS_UNROLL
        for (int i = 0; i < 4; ++i, from += kStep * kRelayResultPitch)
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
      if (p.before) pack.store(static_cast<float*>(p.before) + offset);
      float values[V];
      JAX_OPS_UNROLL
      for (int i = 0; i < V; ++i) values[i] = pack[i];
      activate<V>(p.activation, values);
      Pack<float, V>::of(values).store(static_cast<float*>(p.y.data) + offset);
      from += kStep * kRelayResultPitch, offset += kStep * stride;
    }
  }

  JAX_OPS_DEVICE void work() {
    int parity = team == 0;
    JAX_OPS_ROLLED
    for (int turn = team; turn < block.tiles; turn += plan.teams, parity ^= 1) {
      start();
      if (plan.teams > 1) baton(team).await(parity);
      plan.height == kRelayBatch ? multiply<1>(turn) : multiply<2>(turn);
      const RelayTile tile(plan, block, turn);
      JAX_OPS_UNROLL
      for (int column = 0; column < N; column += kSide) {
        sync(), put(sums[0] + column / 2), sync();
        const int first_out = block.first_column + column;
        plan.whole_vectors ? store<kQuad>(tile, first_out) : store<1>(tile, first_out);
      }
    }
  }
};

}  // namespace jax_ops::dense
