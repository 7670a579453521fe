// Where the tiles lie, in memory and in shared memory.
#pragma once

#include "device/block.cuh"
#include "device/boxes.cuh"
#include "device/span.cuh"
#include "ops/conv/dense/sm90_resident_16bit/plan.h"
#include "ops/conv/epilogue.cuh"

namespace jax_ops::dense::sm90_resident_16bit {

// The plan lies in constant memory, of which a scheduler's cache holds only four lines of 64 bytes.
// The compiler cannot read a shuffled value from there again, and keeps it in a uniform register.
JAX_OPS_DEVICE int held(int value) { return device::from_lane(own_lane() ? 0 : value, 0); }

struct Block {
  int group_tile, instance, split;

  JAX_OPS_DEVICE explicit Block(const Plan& plan) {
    const auto [instances_before, groups] = plan.group_tiles.divide(device::block_index());
    const auto [own_split, own_instance] = plan.instances.divide(instances_before);
    group_tile = groups, instance = own_instance, split = own_split;
  }
};

JAX_OPS_DEVICE int position_of(const Runs& runs, int window, int run = 0) {
  return runs.first + window * runs.scale + run * runs.step;
}

// The keys of a tile's places that lie in a signal.
struct Keys {
  int shift, count;

  static JAX_OPS_DEVICE Keys of(const Runs& runs, int window, int rows_left, int length) {
    return runs.row_step ? Keys{0, rows_left} : Keys{position_of(runs, window), length};
  }

  JAX_OPS_DEVICE bool has(int key) const { return unsigned(key + shift) < unsigned(count); }
};

// Where a tile lies. A few threads work that out for as many tiles, and leave it in shared memory.
struct alignas(16) Record {
  static constexpr int kBatch = kRecords / 2;

  struct Part {
    int64_t origin;  // its first element
    Keys keys;
    int chunks;  // that must be transposed
  };

  int window, rows_left, row;
  int row_tiles;  // that begin before the row's end
  int64_t result;
  bool is_whole;  // the wgrad meets no padding of dy
  Part inputs[2];

  static JAX_OPS_DEVICE Record& of(const Plan& plan, int turn) {
    return shared_at<Record>(plan.records_offset)[turn & (kRecords - 1)];
  }

  static JAX_OPS_DEVICE void write(const Plan& plan, int turn) {
    const Block block(plan);
    const auto [row_tile, tile] = plan.window_tiles.divide(block.split + turn * plan.splits);
    const auto [leaps, beside] = plan.abreast.divide(tile);
    const int row = row_tile * plan.rows, rows_left = plan.batch - row,
              window = leaps * plan.leap + beside * plan.own.length;
    const int idle = most(window + plan.windows - plan.covered, 0) / kTileRows;
    const auto origin = [&](const Spans& spans) {
      return spans.signal.offset(block.instance, row, block.group_tile * spans.channels,
                                 position_of(spans.runs, window));
    };
    const auto input = [&](const Input& input) {
      // Places that are out of order spread over two chunks.
      const int unneeded = most(idle * input.row_tile_chunks - (input.inverse_pitch != 0), 0);
      return Part{origin(input), Keys::of(input.runs, window, rows_left, input.signal.length),
                  (turn < 2 ? input.chunks : input.live_chunks) - unneeded};
    };
    const WgradPlan& c = plan.wgrad;
    const int end = position_of(plan.own, window, plan.own.count - 1) + plan.own.length;
    const bool is_whole = !plan.own.row_step && position_of(plan.own, window) >= c.lag &&
                          end + c.advance <= int(plan.inputs[0].signal.length);
    of(plan, turn) = {window,
                      rows_left,
                      row,
                      plan.windows / kTileRows - idle,
                      origin(plan.fprop.result),
                      is_whole,
                      {input(plan.inputs[0]), input(plan.inputs[1])}};
  }
};
static_assert(sizeof(Record) == kRecordBytes);

// Each input has kMaxDepth of them, and then the sources have two.
JAX_OPS_DEVICE device::Mbarrier& mbarrier(const Plan& plan, int which, int buffer) {
  return shared_at<device::Mbarrier>(plan.mbarriers_offset)[which * kMaxDepth + buffer];
}

inline constexpr int kSources = 2;

JAX_OPS_DEVICE int skew_of(int64_t origin) { return int(origin) & (kOctet - 1); }

// A place among runs that are laid end to end.
struct Place {
  int run, index;

  JAX_OPS_DEVICE Place(const Runs& runs, int place) {
    const auto [quotient, remainder] = runs.period.divide(place);
    run = quotient, index = remainder - runs.skip;
  }

  // What decides, together with a tile, whether the place lies in the signal.
  JAX_OPS_DEVICE int key(const Runs& runs) const {
    if (!runs.row_step) return run * runs.step + index;
    return run < runs.count && unsigned(index) < unsigned(runs.length) ? run : -1;
  }
};

// A line of the spans: where it begins in memory and in shared memory, from the vector that holds
// the tile's first element.
struct Line {
  int run, index, start, staged;

  JAX_OPS_DEVICE Line(const Spans& spans, int skew, int line) {
    const auto [quotient, remainder] = spans.lines.divide(line);
    run = quotient, index = remainder;
    start = skew + run * spans.run_stride + index * spans.line_stride;
    staged = skew + run * spans.run_pitch + index * spans.line_pitch;
  }
};

JAX_OPS_DEVICE uint16_t* spans_of(const Spans& spans, int buffer) {
  return shared_at<uint16_t>(spans.offset + buffer * spans.bytes);
}

}  // namespace jax_ops::dense::sm90_resident_16bit
