// The copy engine brings the slim kernel's spans from memory, and takes its results back.
#pragma once

#include "device/span.cuh"
#include "ops/dense/slim_tile.cuh"

namespace jax_ops::dense {

// Calls copy(box, vector, line, plane, volume). Each thread of the team takes a few runs.
template <typename Copy>
JAX_OPS_DEVICE void each_box(const SlimPlan& plan, const Spans& spans, const SlimRecord& tile,
                             int buffer, Team team, Copy copy) {
  const Runs& runs = spans.runs;
  const SlimBlock block(plan);
  const bool last = spans.unit == 0;
  const int row = (spans.signal.group_stride ? block.group : 0) * plan.batch + tile.row;
  JAX_OPS_ROLLED
  for (int run = team.lane; run < runs.count && run * runs.row_step < tile.rows_left;
       run += team.size) {
    uint16_t* box = spans_of(spans, buffer) + run * spans.run_pitch;
    int position = position_of(runs, tile.window, run);
    JAX_OPS_ROLLED
    for (int i = 0; i < spans.boxes; ++i, box += spans.box_pitch, position += spans.box_positions)
      copy(box, last ? 0 : position >> 3, last ? position : 0, block.set_tile,
           row + run * runs.row_step);
  }
}

JAX_OPS_DEVICE void fetch_boxes(const SlimPlan& plan, const Spans& spans, const device::BoxMap& map,
                                const SlimRecord& tile, int buffer, device::Arrivals& arrivals,
                                Team team) {
  each_box(plan, spans, tile, buffer, team,
           [&](void* box, int vector, int line, int plane, int volume) {
             arrivals.add_bytes(2 * spans.box_pitch);
             arrivals.copy_box(box, map, vector, line, plane, volume);
           });
}

JAX_OPS_DEVICE void store_boxes(const SlimPlan& plan, const Spans& spans, const device::BoxMap& map,
                                const SlimRecord& tile, int buffer, Team team) {
  each_box(plan, spans, tile, buffer, team,
           [&](void* box, int vector, int line, int plane, int volume) {
             device::store_box(box, map, vector, line, plane, volume);
           });
}

// Lines come as whole vectors, with whatever of the array lies around them.
JAX_OPS_DEVICE void fetch_lines(const Spans& spans, int64_t origin, int buffer,
                                device::Arrivals& arrivals, Team team) {
  const int64_t base = origin & -kOctet;
  const uint16_t* from = static_cast<const uint16_t*>(spans.signal.data) + base;
  const int lowest = base < 0 ? -int(base) : 0, end = clamped(spans.size - base, 0, INT32_MAX);
  JAX_OPS_ROLLED
  for (int i = team.lane; i < line_count(spans); i += team.size) {
    const Line line(spans, skew_of(origin), i);
    uint16_t* to = spans_of(spans, buffer) + (line.staged - line.start);
    const int first = most(line.start & -kOctet, lowest),
              last = least((line.start & -kOctet) + spans.vectors * kOctet, end),
              whole = last & -kOctet;
    if (first < whole) {
      arrivals.add_bytes(2 * (whole - first));
      arrivals.copy_vectors(to + first, from + first, 2 * (whole - first));
    }
    JAX_OPS_ROLLED
    for (int at = most(first, whole); at < last; ++at)
      Pack<uint16_t, 1>::load(from + at).store_shared(to + at);
  }
}

// A line of the result: `count` elements, of which `whole` vectors' worth follow the first `head`.
struct ResultLine {
  const uint16_t* from;
  uint16_t* to;
  int count, head, whole;

  JAX_OPS_DEVICE ResultLine(const Spans& spans, const SlimRecord& tile, int buffer, void* array,
                            int index) {
    const Runs& runs = spans.runs;
    const Line line(spans, skew_of(tile.result), index);
    const int left = int(spans.signal.length) - position_of(runs, tile.window, line.run),
              positions =
                  line.run * runs.row_step < tile.rows_left ? most(least(left, runs.length), 0) : 0;
    count = spans.unit ? positions * spans.unit : line.index < positions ? spans.channels : 0;
    head = least(-line.start & (kOctet - 1), count), whole = (count - head) & -kOctet;
    from = spans_of(spans, buffer) + line.staged;
    to = static_cast<uint16_t*>(array) + (tile.result & -kOctet) + line.start;
  }
};

JAX_OPS_DEVICE void store_lines(const Spans& spans, const SlimRecord& tile, int buffer, void* array,
                                Team team) {
  JAX_OPS_ROLLED
  for (int i = team.lane; i < line_count(spans); i += team.size) {
    const ResultLine line(spans, tile, buffer, array, i);
    if (line.whole)
      device::store_vectors(line.to + line.head, line.from + line.head, 2 * line.whole);
  }
}

// What `store_lines` leaves. Four threads share a line.
JAX_OPS_DEVICE void store_ends(const Spans& spans, const SlimRecord& tile, int buffer, void* array,
                               Team team) {
  JAX_OPS_ROLLED
  for (int i = team.lane; i < 4 * line_count(spans); i += team.size) {
    const ResultLine line(spans, tile, buffer, array, i >> 2);
    Pack<uint16_t, 1> elements[4] = {};
    const auto each = [&](auto visit) {
      JAX_OPS_UNROLL
      for (int j = 0; j < 4; ++j) {
        const int at = (i & 3) + j % 2 * 4 + j / 2 * (line.head + line.whole);
        visit(elements[j], at, at < (j / 2 ? line.count : line.head));
      }
    };
    each([&](auto& element, int at, bool exists) {
      if (exists) element = element.load_shared(line.from + at);
    });
    each([&](auto& element, int at, bool exists) { element.store_if(exists, line.to + at); });
  }
}

}  // namespace jax_ops::dense
