#pragma once

#include "ops/conv/dense/sm90_specialized/quads.cuh"
#include "ops/conv/dense/sm90_specialized/ring.cuh"
#include "ops/reduce/team.cuh"

namespace jax_ops::dense::sm90_specialized {

// TMA fills the ring, and rounds x on the way. The last warpgroup sums dy, rounds it, and turns it
// into strips of four windows, one stage ahead of the consumers. Channel i of the octet's quad g
// becomes column 8 * i + g.
template <int kShape, bool kLast>
struct WgradKernel {
  static constexpr bool kNeedsHopper = true;
  static constexpr int N = kWgradShapes[kShape].columns,
                       kConsumers = kWgradShapes[kShape].consumers;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroupThreads, kMinBlocks = 1;
  // Four warpgroups begin with 128 registers a thread.
  static constexpr bool kTrades = kConsumers == 3 && N > 64;
  static constexpr int kConsumerRegisters = N > 96 ? 160 : 144;
  // ptxas keeps a product's operands out of the first 24, so beside 128 sums one tile's rows fit.
  static constexpr int kTilesAtOnce = kTrades && N > 96 ? 1 : 2;
  static constexpr int kColumnPitch = kWgradShapes[kShape].column_pitch();
  using Ring = BasicRing<WgradPlan, kWgradDepth>;
  using Reader = QuadReader<kLast>;
  using Sums = float[2 / kTilesAtOnce][kTilesAtOnce][N / 2];

  Wgrad c;
  WgradPlan plan;
  device::TensorMap x_map, dy_map;

  struct Tile {
    int instance, group, out, split, stages;
    int first_unit, units, first_octet, octets;
  };

  // Neighbouring blocks take the same windows, which they then find in L2.
  JAX_OPS_DEVICE Tile own_tile() const {
    const auto [column_tiles_before, row_tile] = plan.row_tiles.divide(device::block_index());
    const auto [groups_before, column_tile] = plan.column_tiles.divide(column_tiles_before);
    const auto [instances_before, group] = plan.groups.divide(groups_before);
    const auto [split, instance] = plan.instances.divide(instances_before);
    const int first = row_tile * 4 * kConsumers, units = least(plan.units - first, 4 * kConsumers),
              octet = plan.taps.quotient(first);
    const int stages = (plan.items - 1 - split) / unsigned(plan.splits) + 1,
              octets = plan.taps.quotient(first + units - 1) - octet + 1;
    return {instance, group, column_tile * N, split, stages, first, units, octet, octets};
  }

  struct Item {
    int row, window, steps;
  };

  // From the end, where the kernel before this one is likely to have left its last data in L2.
  JAX_OPS_DEVICE Item locate(const Tile& tile, int turn) const {
    const auto [row, window_tile] =
        plan.window_tiles.divide(plan.items - 1 - (tile.split + turn * plan.splits));
    const int window = window_tile * plan.windows;
    return {row, window, (least(plan.dy.length - window, plan.windows) + kStepWindows - 1) >> 3};
  }

  JAX_OPS_DEVICE bool taps_apart() const { return kLast && plan.taps_apart; }

  JAX_OPS_DEVICE char* stage_of(const Ring& ring) const {
    return shared_at(ring.stage * plan.stage_bytes);
  }

  JAX_OPS_DEVICE char* strips_of(int turn) const {
    return shared_at(plan.strips_offset + (turn & 1) * plan.strips_bytes);
  }

  JAX_OPS_DEVICE device::Mbarrier& turned(int turn) const {
    return Ring::mbarrier(plan, 2 * kWgradDepth + (turn & 1));
  }

  JAX_OPS_DEVICE void sync_consumers(int round) const {
    device::Mbarrier& mbarrier = Ring::mbarrier(plan, kWgradMbarriers - 1);
    mbarrier.arrive(), mbarrier.await(round);
  }

  JAX_OPS_DEVICE int64_t first_out(const Tile& tile) const {
    return (tile.instance * c.groups + tile.group) * c.outs + tile.out;
  }

  // The producer's warps share out the boxes.
  JAX_OPS_DEVICE void fetch(const Ring& ring, const Tile& tile, int turn, int warp) const {
    const Item item = locate(tile, turn);
    const auto corner = [&](const Signal& signal, int octet, int position) -> QuadCorner {
      return {octet, position, tile.group,
              (signal.instance_stride ? tile.instance : 0) * int(c.batch) + item.row};
    };
    device::fence_proxy_async();
    if (!kLast || warp < N / kOctet) {
      const auto at = corner(c.dy, tile.out / unsigned(kOctet) + kLast * warp, item.window);
      fetch_box<kLast>(ring.full(), dy_map, plan.dy, at, warp, false, stage_of(ring));
    }
    const int panels = taps_apart() ? tile.units : tile.octets;
    JAX_OPS_ROLLED
    for (int box = warp; box < (kLast ? panels : kQuad); box += 4) {
      const auto [octet, tap] = plan.taps.divide(tile.first_unit + box);
      const auto at =
          corner(c.x, taps_apart() ? octet : tile.first_octet + kLast * box,
                 item.window * plan.x.stride - plan.x.pad + taps_apart() * tap * int(c.dilation));
      fetch_box<kLast>(ring.full(), x_map, plan.x, at, box, true, stage_of(ring));
    }
    ring.full().arrive();
  }

  // A warp has one octet of dy.
  JAX_OPS_DEVICE void produce(const Tile& tile, int warp, int lane) const {
    const int quad = 8 * warp + Reader::spread(plan.dy, lane / 4);
    const int column = kOctet * warp + (lane & ~7) + Reader::spread(plan.dy, lane % 8);
    const Reader reader(plan.dy, quad, 0, 0, plan.dy.length);
    float totals[kQuad] = {};
    Ring ahead(plan), ring(plan);
    JAX_OPS_ROLLED
    for (int turn = -1; turn < tile.stages; ++turn, ahead.advance()) {
      // With three stages, that is the one of the turn before last, whose strips this turn takes.
      ahead.await_empty();
      if (lane == 0 && turn + 1 < tile.stages) fetch(ahead, tile, turn + 1, warp);
      if (turn < 0) continue;
      const Item item = locate(tile, turn);
      char* strips = strips_of(turn) + column * kVectorBytes;
      ring.await_full();
      const auto store = [&](typename Reader::Step& quads) {
        JAX_OPS_UNROLL
        for (int half = 0; half < 2; ++half, strips += N * kVectorBytes) {
          JAX_OPS_UNROLL
          for (int i = 0; i < kQuad; ++i) {
            totals[i] += quads[half][i];
            quads[half].words[i] = device::round_tf32(quads[half].words[i]);
          }
          device::stmatrix<false>(strips, quads[half].words);
        }
      };
      if (warp < N / kOctet) reader.walk(stage_of(ring), item.window, item.steps, store, [] {});
      device::fence_proxy_async();
      turned(turn).arrive(), ring.advance();
    }
    const bool stores = c.sums.of[1].data && tile.first_unit == 0 && lane % 4 == 0 &&
                        kQuad * quad < least(N, int(c.outs) - tile.out);
    JAX_OPS_UNROLL
    for (int i = 0; i < kQuad; ++i) {
      const float total = reduce::sum_lanes(totals[i], 1, 4);
      if (stores)
        reduce::store_sum(c.sums.of[1], tile.split, first_out(tile) + kQuad * quad + i, total);
    }
  }

  // A lane's four rows are the channels of its quad. Units past the last repeat it.
  JAX_OPS_DEVICE void multiply(Sums& sums, const Tile& tile, int warp, int term) const {
    const int own = least(warp, tile.units - 1);
    const auto [octet, unit] = plan.taps.divide(tile.first_unit + own);
    const auto [quad, tap] = plan.taps.divide(8 * unit + term);
    const int distance = (plan.taps_within_quads ? tap : unit) * int(c.dilation);
    const Reader reader(plan.x,
                        8 * (taps_apart() ? own : octet - tile.first_octet) +
                            (plan.taps_within_quads ? quad : term),
                        distance, taps_apart() ? 0 : distance, plan.dy.length);
    Ring ring(plan);
    JAX_OPS_ROLLED
    for (int turn = 0; turn < tile.stages; ++turn, ring.leave_empty()) {
      const Item item = locate(tile, turn);
      ring.await_full(), turned(turn).await(turn >> 1 & 1);
      if ((warp & ~3) >= tile.units) continue;
      const char* strips = strips_of(turn);
      reader.walk(
          stage_of(ring), item.window, item.steps,
          [&](const typename Reader::Step& quads) {
            JAX_OPS_UNROLL
            for (int part = 0; part < 2 / kTilesAtOnce; ++part) {
              if (part) device::wgmma_wait<0>(sums[0]);
              uint32_t rows[1][kTilesAtOnce][4];
              JAX_OPS_UNROLL
              for (int i = 0; i < 4 * kTilesAtOnce; ++i)
                rows[0][i / 4][i % 4] = quads[i / 2 % 2].words[(part + i / 4) * 2 + i % 2];
              device::wgmma_async<float, N, false>(sums[part], rows, strips, N, 0);
            }
            strips += 2 * N * kVectorBytes;
          },
          [&] { device::wgmma_wait<0>(sums[2 - kTilesAtOnce]); });
    }
  }

  JAX_OPS_DEVICE float* staged(int unit, int term) const {
    return shared_at<float>((9 * unit + term) * kVectorBytes);
  }

  // The threads run along an out's weights in their own order, and find each in the staged sums.
  JAX_OPS_DEVICE void store_weights(const Tile& tile) const {
    const int taps = plan.taps.divisor(), all = int(c.channels) * taps,
              first = tile.first_octet * kOctet * taps, outs = least(N, int(c.outs) - tile.out);
    JAX_OPS_ROLLED
    for (int index = device::thread_index();
         index < least(tile.octets * kOctet * taps, all - first);
         index += kConsumers * kWarpgroupThreads) {
      const auto [channel, tap] = plan.taps.divide(index);
      const int quad = channel / kQuad % 8,
                term = plan.taps_within_quads ? quad * taps + tap : 8 * tap + quad;
      const int unit = (tile.first_octet + channel / kOctet) * taps + term / 8 - tile.first_unit;
      if (unsigned(unit) >= unsigned(tile.units)) continue;
      const float* from = staged(unit, term % 8) + channel % kQuad;
      const reduce::Sums& sums = c.sums.of[0];
      const int64_t place = tile.split * sums.count + first_out(tile) * all + first + index;
      const auto store = [&]<typename T>(T) {
        T* to = static_cast<T*>(sums.data) + place;
        JAX_OPS_ROLLED
        for (int left = outs; left > 0; left -= kOctet, from += kOctet * kColumnPitch) {
          float values[kOctet];
          JAX_OPS_UNROLL
          for (int i = 0; i < kOctet; ++i)
            values[i] = from[(i % kQuad * 8 + i / kQuad) * kColumnPitch];
          JAX_OPS_UNROLL
          for (int i = 0; i < kOctet; ++i, to = device::advanced(to, all * sizeof(T)))
            Pack<T, 1>::of(values + i).store_if((i & -kQuad) < left, to);
        }
      };
      sums.type == Type::kF32 ? store(float{}) : visit_element<2>(sums.type, store);
    }
  }

  JAX_OPS_DEVICE void consume(const Tile& tile, int warp, int lane) const {
    Sums sums = {};
    const int term = Reader::spread(plan.x, lane / 4);
    multiply(sums, tile, warp, term);
    sync_consumers(0);
    const float *first = sums[0][0], *second = sums[2 - kTilesAtOnce][kTilesAtOnce - 1];
    float* to = staged(warp, term) + lane % 4 * 2 * kColumnPitch;
    JAX_OPS_UNROLL
    for (int j = 0; j < N / 4; ++j) {
      const int at = j / 2 * 4 + j % 2;
      const float quad[] = {first[at], first[at + 2], second[at], second[at + 2]};
      Pack<float, kQuad>::of(quad).store_shared(to + (j / 2 * 8 + j % 2) * kColumnPitch);
    }
    sync_consumers(1);
    store_weights(tile);
  }

  JAX_OPS_DEVICE void operator()() const {
    const int me = device::thread_index(), warp = device::from_lane(me / kWarp, 0);
    if (me < kWgradMbarriers) {
      const bool of_consumers = me / kWgradDepth == 1 || me == kWgradMbarriers - 1;
      Ring::mbarrier(plan, me).prepare(
          me < kWgradDepth ? 4 : (of_consumers ? kConsumers : 1) * kWarpgroupThreads);
    }
    device::sync_block();
    if (warp >= 4 * kConsumers) {
      if constexpr (kTrades) device::give_registers<512 - kConsumers * kConsumerRegisters>();
      produce(own_tile(), warp % 4, me % kWarp);
    } else {
      if constexpr (kTrades) device::take_registers<kConsumerRegisters>();
      consume(own_tile(), warp, me % kWarp);
    }
  }
};

}  // namespace jax_ops::dense::sm90_specialized
