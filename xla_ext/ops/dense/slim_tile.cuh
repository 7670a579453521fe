// Where the slim kernel's tiles lie, in memory and in shared memory.
#pragma once

#include "device/block.cuh"
#include "device/boxes.cuh"
#include "device/pack.cuh"
#include "ops/dense/slim_plan.h"

namespace jax_ops::dense {

using Octet = Pack<uint16_t, kOctet>;

struct SlimBlock {
  int set_tile, group, part;

  JAX_OPS_DEVICE explicit SlimBlock(const SlimPlan& plan) {
    const auto [groups_before, sets] = plan.set_tiles.divide(device::block_index());
    const auto [own_part, own_group] = plan.groups.divide(groups_before);
    set_tile = sets, group = own_group, part = own_part;
  }
};

JAX_OPS_DEVICE int position_of(const Runs& runs, int window, int run = 0) {
  return runs.first + window * runs.scale + run * runs.step;
}

// Where a tile lies. A few threads work that out for as many tiles, and leave it in shared memory.
struct alignas(16) SlimRecord {
  static constexpr int kBatch = kSlimRecords / 2;

  int window, rows_left;
  int row;
  int has_windows;            // whether all of them exist
  int64_t inputs[2], result;  // each one's first element

  static JAX_OPS_DEVICE SlimRecord& of(const SlimPlan& plan, int turn) {
    return shared_at<SlimRecord>(plan.records_offset)[turn & (kSlimRecords - 1)];
  }

  static JAX_OPS_DEVICE void write(const SlimPlan& plan, int turn) {
    const SlimBlock block(plan);
    const auto [row_tile, tile] = plan.window_tiles.divide(block.part + turn * plan.parts);
    const auto [leaps, beside] = plan.abreast.divide(tile);
    const int row = row_tile * plan.rows, window = leaps * plan.leap + beside * plan.own.length;
    const auto origin = [&](const Spans& spans) {
      return spans.signal.offset(block.group, row, block.set_tile * spans.channels,
                                 position_of(spans.runs, window));
    };
    const int end = position_of(plan.own, window, plan.own.count - 1) + plan.own.length;
    of(plan, turn) = {window,
                      plan.batch - row,
                      row,
                      !plan.own.row_step && end <= int(plan.inputs[0].signal.length),
                      {origin(plan.inputs[0]), origin(plan.inputs[1])},
                      origin(plan.product.result)};
  }
};
static_assert(sizeof(SlimRecord) == kSlimRecordBytes);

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

// The keys of a tile's places that lie in a signal of `length`.
struct Keys {
  int shift, count;

  JAX_OPS_DEVICE Keys(const Runs& runs, const SlimRecord& tile, int length)
      : shift(runs.row_step ? 0 : position_of(runs, tile.window)),
        count(runs.row_step ? tile.rows_left : length) {}

  JAX_OPS_DEVICE bool has(int key) const { return unsigned(key + shift) < unsigned(count); }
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

JAX_OPS_DEVICE int line_count(const Spans& spans) {
  return spans.runs.count * spans.lines.divisor();
}

JAX_OPS_DEVICE uint16_t* spans_of(const Spans& spans, int buffer) {
  return shared_at<uint16_t>(spans.offset + buffer * spans.bytes);
}

JAX_OPS_DEVICE char* strips_of(const SlimInput& input, int turn) {
  return shared_at(input.strips_offset + (turn & 1) * input.strips_bytes);
}

// For each of a tile's windows, all ones if it exists. Of every kTileRows, the sixteen that a lane
// of the correlation needs are adjacent.
JAX_OPS_DEVICE uint16_t* masks_of(const SlimPlan& plan, int turn) {
  return shared_at<uint16_t>(plan.correlation.masks_offset) + (turn & 1) * plan.windows;
}

}  // namespace jax_ops::dense
