// The warpgroups that make y or dx.
#pragma once

#include <utility>

#include "ops/conv/dense/sm90_resident_16bit/tile.cuh"

namespace jax_ops::dense::sm90_resident_16bit {

// Where in the result's spans a group's first out goes, for one phase of a window.
JAX_OPS_DEVICE int result_offset(const Plan& plan, int window, int phase) {
  const FpropPlan& p = plan.fprop;
  const Spans& spans = p.result;
  const Place place(plan.own, window);
  const int position = place.index * p.phases + phase,
            panel = spans.swizzled ? position / kTileRows : 0;
  if (!p.has_matrices && (place.run >= spans.runs.count || position >= spans.runs.length))
    return kNowhere;
  return place.run * spans.run_pitch + panel * spans.box_pitch +
         (position - panel * kTileRows) * spans.position_pitch;
}

JAX_OPS_DEVICE uint32_t& places_of(int offset, int job) {
  return shared_at<uint32_t>(
      offset)[job * kWarpgroupThreads + own_thread() % unsigned{kWarpgroupThreads}];
}

// For each job of its warpgroup, where the thread's row of the first matrices goes, or else the
// first of each of its two rows of sums.
JAX_OPS_DEVICE void write_places(const Plan& plan, int warp) {
  const FpropPlan& p = plan.fprop;
  const int lane = own_lane(), line = p.result.unit ? lane % 8 : 0;
  const int out = p.has_matrices ? lane / 16 * kOctet + line : lane % 4 * 2;
  JAX_OPS_ROLLED
  for (int job = warp / 4; job < p.jobs; job += p.warpgroups) {
    const auto [phase, row_tile] = p.row_tiles.divide(job);
    const auto place_of = [&](int row) -> uint32_t {
      const int offset = result_offset(plan, row_tile * kTileRows + warp % 4 * 16 + row, phase);
      if (offset == kNowhere) return kNowhere;
      return (offset ^ p.result.swizzled * (out % kOctet) * kOctet) + out * p.result.channel_pitch;
    };
    places_of(p.places_offset, job) = p.has_matrices
                                          ? place_of(lane % 16 - line)
                                          : place_of(lane / 4) | place_of(lane / 4 + 8) << 16;
  }
}

template <typename T, int N, bool kFused>
struct FpropWarpgroup {
  using Sums = float[1][N / 2];

  const Plan& plan;
  const FpropPlan& p = plan.fprop;
  int slots = held(plan.inputs[0].strip_slots), pitch = held(p.result.channel_pitch);
  int strips_offset = held(plan.inputs[0].strips_offset),
      strips_bytes = held(plan.inputs[0].strips_bytes);
  int spans_offset = held(p.result.offset), spans_bytes = held(p.result.bytes);
  int weights_offset = held(p.weights_offset), places_offset = held(p.places_offset);
  int warpgroups = held(p.warpgroups), jobs = held(p.jobs), row_tiles = held(p.row_tiles.divisor());
  int has_group_biases = held(p.epilogue.bias.data && plan.groups > 1),
      is_bare = held(p.epilogue.is_bare() && !(kFused && plan.sources));
  int has_lines = held(p.result.unit), swizzle = held(p.result.swizzled * kOctet),
      outs = held(p.outs);
  Pack<float, 4> biases[N / 16] = {};
  int octet_bytes[N / kOctet] = {};  // where each eight outs begin in the result's spans

  JAX_OPS_DEVICE void prepare() {
    JAX_OPS_UNROLL
    for (int j = 1; j < N / kOctet; ++j) octet_bytes[j] = held(2 * j * kOctet * pitch);
  }

  JAX_OPS_DEVICE void load_biases(int group) {
    const float* from = shared_at<float>(p.biases_offset) + group * N + own_lane() % 4 * 4;
    JAX_OPS_UNROLL
    for (int j = 0; j < N / 16; ++j) biases[j] = Pack<float, 4>::load_shared(from + 16 * j);
  }

  JAX_OPS_DEVICE void multiply(Sums& sums, const char* rows, const char* weights, int step,
                               int end) const {
    const auto run = [&]<int kSteps>(std::integral_constant<int, kSteps>) {
      JAX_OPS_ROLLED
      for (; step + kSteps <= end; step += kSteps) {
        device::wgmma_async_shared<T, N, kSteps>(sums, rows, slots, p.step_slots, weights, N + 1,
                                                 step);
        device::wgmma_wait<0>(sums);
      }
      return step == end;
    };
    // Products that are in flight across a branch make the compiler wait for every one.
    [&]<int... kSteps>(std::integer_sequence<int, kSteps...>) {
      (run(std::integral_constant<int, kSteps>{}) || ...);
    }(std::integer_sequence<int, 12, 8, 5, 4, 2, 1>{});
  }

  // `to` is where the spans hold the group's first out.
  template <bool kMatrices>
  JAX_OPS_DEVICE void put(const Sums& sums, uint16_t* to, uint32_t places) const {
    if constexpr (kMatrices) {
      to += places;
      if (!has_lines) {
        JAX_OPS_UNROLL
        for (int j = 0; j < N / 16; ++j)
          device::stmatrix_rounded<T, false>(to + 16 * j, sums[0] + 8 * j);
      } else {
        JAX_OPS_UNROLL
        for (int j = 0; j < N / 16; ++j)
          device::stmatrix_rounded<T, true>(to + 16 * j * pitch, sums[0] + 8 * j);
      }
    } else {
      const int left = outs - own_lane() % 4 * 2;
      JAX_OPS_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int place = places >> 16 * half & 0xffff;
        if (place == kNowhere) continue;
        uint16_t* const firsts[] = {to + place, to + (place ^ swizzle) + pitch};
        JAX_OPS_UNROLL
        for (int j = 0; j < N / 8; ++j) {
          const float* pair = sums[0] + 4 * j + 2 * half;
          const uint32_t both = device::round_pair<T>(pair[0], pair[1]);
          JAX_OPS_UNROLL
          for (int i = 0; i < 2; ++i) {
            const uint32_t bits = both >> 16 * i;
            if (8 * j + kStepChannels < N || 8 * j + i < left)
              device::write_shared<2>(reinterpret_cast<char*>(firsts[i]) + octet_bytes[j], &bits);
          }
        }
      }
    }
  }

  // A source in the result's spans. It is read in order, and so needs registers for few outs.
  struct Staged {
    const uint16_t* row;
    int pitch, has_lines;
    mutable Pack<T, 8> pack;

    JAX_OPS_DEVICE float operator[](int i) const {
      const uint16_t* from = row + i / 8 * 16 * pitch;
      if (i % 8 == 0)
        has_lines ? device::ldmatrix<true>(from, pack.words)
                  : device::ldmatrix<false>(from, pack.words);
      return pack[i % 8];
    }
  };

  JAX_OPS_DEVICE void await_sources(int turn) const {
    if (kFused && plan.sources) mbarrier(plan, kSources, turn & 1).await(turn >> 1 & 1);
  }

  template <bool kMatrices>
  JAX_OPS_DEVICE void work(int turn, int warpgroup) {
    const Record& tile = Record::of(plan, turn);
    uint16_t* spans = shared_at<uint16_t>(spans_offset + (turn & 1) * spans_bytes);
    if (!kMatrices) spans += skew_of(tile.result);
    const int needed = tile.row_tiles;
    if (turn == 0) load_biases(0);
    JAX_OPS_ROLLED
    for (int job = warpgroup, phase = 0, row_tile = warpgroup; job < jobs;
         job += warpgroups, row_tile += warpgroups) {
      JAX_OPS_ROLLED
      for (; row_tile >= row_tiles; ++phase) row_tile -= row_tiles;
      if (row_tile >= needed) continue;
      const uint32_t places = places_of(places_offset, job);
      const int first = p.phase_steps[phase], end = p.phase_steps[phase + 1];
      const char* rows = shared_at(strips_offset + (turn & 1) * strips_bytes +
                                   row_tile * kTileRows * kVectorBytes);
      const char* weights = shared_at(weights_offset);
      uint16_t* to = spans;
      JAX_OPS_ROLLED
      for (int group = 0;;) {
        if (has_group_biases) load_biases(group);
        Sums sums;
        JAX_OPS_UNROLL
        for (int i = 0; i < N / 2; ++i) sums[0][i] = biases[i / 8][i / 4 % 2 * 2 + i % 2];
        multiply(sums, rows, weights, first, end);
        const auto store = [&](void* own, const float*) {
          put<kMatrices>(sums, static_cast<uint16_t*>(own), places);
        };
        if (JAX_OPS_LIKELY(is_bare)) {
          store(to, sums[0]);
        } else if constexpr (kFused) {
          await_sources(turn);
          const SourceValues<Staged> staged{{to + places + spans_bytes, pitch, has_lines},
                                            {to + places, pitch, has_lines}};
          finish<N / 2>(p.epilogue, plan.sources, staged, sums[0], store, to,
                        p.preactivation ? to + spans_bytes : nullptr);
        } else {
          // Two buffers on, and `spans_bytes` counts half as many elements.
          finish<N / 2>(p.epilogue, sums[0], store, to,
                        p.preactivation ? to + spans_bytes : nullptr);
        }
        if (++group == plan.groups) break;
        rows += p.steps_of_tap * slots * kStepBytes, weights += p.group_bytes, to += N * pitch;
      }
    }
    await_sources(turn);  // without a job too, or it could not tell their rounds apart
  }
};

}  // namespace jax_ops::dense::sm90_resident_16bit
