// The warpgroups that sum the parameters' gradients.
#pragma once

#include "ops/conv/dense/sm90_resident_tf32/tile.cuh"
#include "ops/reduce/team.cuh"

namespace jax_ops::dense::sm90_resident_tf32 {

// The two take the units of a tile in turn, and each of a warpgroup's is a job with sums of its
// own.
template <int N, bool kLast, bool kFused>
struct WgradWarpgroup {
  using Reader = StageReader<kLast, false>;
  static constexpr int kJobs = kRowSums / N, kThreads = kWgradConsumers * kWarpgroupThreads;

  const Plan& plan;
  const Block& block;
  const device::TensorMap& input_map;
  int warpgroup;
  int me = device::thread_index() % kThreads;
  // Rows past a chunk's last repeat its first.
  Reader reader{plan.pitch, me / kWarp * 16 & (plan.height - 1), me % kWarp};
  float sums[kJobs][1][N / 2] = {};
  float biases[kJobs][2] = {};

  static JAX_OPS_DEVICE void sync() { device::sync_some(kConsumers, kThreads); }

  static JAX_OPS_DEVICE device::Mbarrier& mbarrier(const Plan& plan) {
    return Ring::mbarrier(plan, Ring::kInput);
  }

  // The input has only one buffer, so the second warp sends the next tile's to L2.
  static JAX_OPS_DEVICE void fetch_input(const Plan& plan, const Block& block,
                                         const device::TensorMap& map, int turn) {
    const int me = device::thread_index(), warp = me / kWarp;
    if (me % kWarp != 0 || warp > 1 || turn + warp >= block.tiles) return;
    const Tile tile(plan, block, turn + warp);
    locate_box<kLast>(plan, block, plan.input, tile.row, 0, tile.window, [&](auto... corner) {
      if (warp > 0) return device::tma_prefetch(map, corner...);
      mbarrier(plan).expect(N * kTileRows * sizeof(float));
      mbarrier(plan).tma_load(shared_at(plan.input_offset), map, corner...);
    });
  }

  // Makes strips of the input, with zeros where dy has no position `first` further on. dy arrives
  // as zeros there, but the input need not be finite. A thread takes one quad of some channels.
  JAX_OPS_DEVICE void transpose_input(int first) const {
    constexpr int kQuads = kTileRows / kQuad, kAbreast = kThreads / kQuads;
    const int quad = kLast ? me / kAbreast : me % kQuads, own = kLast ? me % kWarp : me / kQuads;
    const float* input = shared_at<float>(plan.input_offset);
    Quad terms[N / kAbreast];
    JAX_OPS_UNROLL
    for (int j = 0; j < N / kAbreast; ++j) {
      const int channel = own ^ j * kAbreast;
      if constexpr (!kLast)
        terms[j] = Quad::load_shared(input + channel * kTileRows + quad * kQuad);
      JAX_OPS_UNROLL
      for (int e = 0; e < kQuad && kLast; ++e)
        device::read_shared<4>(input + Reader::term_of(quad, e) * N + channel, terms[j].words + e);
    }
    if constexpr (kFused)
      activate(plan.fprop.sources.activation.kind, plan.fprop.sources.activation.slope, terms);
    JAX_OPS_UNROLL
    for (int i = 0; i < N / kAbreast * kQuad; ++i) {
      uint32_t& word = terms[i / kQuad].words[i % kQuad];
      const int position = first + Reader::term_of(quad, i % kQuad);
      word = unsigned(position) < unsigned(plan.fprop.x.length) ? device::round_tf32(word) : 0;
    }
    sync();
    JAX_OPS_UNROLL
    for (int j = 0; j < N / kAbreast; ++j)
      terms[j].store_shared(shared_at<float>(plan.strips_offset) +
                            (quad * (N + 1) + (own ^ j * kAbreast)) * kQuad);
    device::fence_proxy_async();
    sync();
  }

  JAX_OPS_DEVICE void multiply(int job, const float* unit, bool sums_dy) {
    JAX_OPS_UNROLL
    for (int batch = 0; batch < kTileRows / kBatchTerms; ++batch) {
      Rows rows;
      reader.read(unit, batch, rows);
      JAX_OPS_UNROLL
      for (int i = 0; i < 4 * kBatchTerms / kStepTerms; ++i) {
        if (sums_dy) biases[job][i % 2] += device::as_float(rows[i / 4][0][i % 4]);
      }
      round_rows(rows);
      device::wgmma_async<float, N, false>(sums[job], rows, shared_at(plan.strips_offset), N + 1,
                                           batch * kBatchTerms / kStepTerms);
    }
    device::wgmma_wait<0>(sums[job]);
  }

  JAX_OPS_DEVICE void work() {
    const Fprop& p = plan.fprop;
    const int taps = plan.taps.divisor(), units = plan.chunks * taps;
    Ring ring(plan, 0);
    JAX_OPS_ROLLED
    for (int turn = 0; turn < block.tiles; ++turn) {
      // A warpgroup waits for the other's stages too, or it could not tell their laps apart.
      int stage = 0;
      const auto pass_on_to = [&](int unit) {
        JAX_OPS_ROLLED
        for (; stage < plan.units[unit].stage; ++stage) ring.await_full(), ring.leave_empty();
      };
      pass_on_to(warpgroup);
      // At the ends of a row each tap leaves out positions of its own, so the units go one by one.
      const Tile tile(plan, block, turn);
      const bool is_inside =
          tile.position(p, 0) >= 0 && tile.position(p, taps - 1) + kTileRows <= int(p.x.length);
      mbarrier(plan).await(turn & 1);
      JAX_OPS_ROLLED
      for (int first = 0, end; first < units; first = end) {
        end = is_inside ? units : first + 1;
        transpose_input(tile.position(p, plan.units[first].tap));
        if (end == units) fetch_input(plan, block, input_map, turn + 1);
        JAX_OPS_UNROLL
        for (int job = 0; job < kJobs; ++job) {
          const int unit = job * kWgradConsumers + warpgroup;
          if (unit >= end) break;
          if (unit < first) continue;
          ring.await_full();
          multiply(job, ring.data() + plan.units[unit].offset,
                   plan.sums.of[1].data && plan.units[unit].tap == plan.bias_tap);
          pass_on_to(unit + kWgradConsumers);
        }
      }
    }
  }

  // The dgrad has the taps in reverse.
  JAX_OPS_DEVICE void stage_gradients() const {
    const Fprop& p = plan.fprop;
    float* staged = shared_at<float>(0);
    const int taps = plan.taps.divisor(), first = me % 4 * 2;
    JAX_OPS_UNROLL
    for (int i = 0; i < 2 * kJobs; ++i) {
      const int job = i / 2, half = i % 2, row = me / kWarp % 4 * 16 + 8 * half + me % kWarp / 4;
      const auto [chunk, tap] = plan.taps.divide(job * kWgradConsumers + warpgroup);
      const int line = chunk * plan.height + row;
      const float bias = reduce::sum_lanes(biases[job][half], 1, 4);
      if (row >= plan.height || line >= p.channels) continue;
      if (tap == plan.bias_tap && first == 0)
        staged[int(p.channels) * plan.sums_pitch + line] = bias;
      float* to = staged + line * plan.sums_pitch + (first + 1) * taps - 1 - tap;
      JAX_OPS_UNROLL
      for (int j = 0; j < N / 4; ++j)
        to[(j / 2 * 8 + j % 2) * taps] = sums[job][0][j / 2 * 4 + 2 * half + j % 2];
    }
  }
};

}  // namespace jax_ops::dense::sm90_resident_tf32
