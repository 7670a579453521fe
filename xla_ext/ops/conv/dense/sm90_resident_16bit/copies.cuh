// TMA brings the spans from memory, and takes the results back.
#pragma once

#include "ops/conv/dense/sm90_resident_16bit/tile.cuh"

namespace jax_ops::dense::sm90_resident_16bit {

// Calls copy(box, vector, line, plane, volume). Each thread of the team takes a few runs.
template <typename Copy>
JAX_OPS_DEVICE void each_box(const Plan& plan, const Spans& spans, const Record& tile, int buffer,
                             Team team, Copy copy) {
  const Runs& runs = spans.runs;
  const Block block(plan);
  const bool last = spans.unit == 0;
  const int row = (spans.signal.instance_stride ? block.instance : 0) * plan.batch + tile.row;
  JAX_OPS_ROLLED
  for (int run = team.lane; run < runs.count && run * runs.row_step < tile.rows_left;
       run += team.size) {
    uint16_t* box = spans_of(spans, buffer) + run * spans.run_pitch;
    int position = position_of(runs, tile.window, run);
    JAX_OPS_ROLLED
    for (int i = 0; i < spans.boxes; ++i, box += spans.box_pitch, position += spans.box_positions)
      copy(box, last ? 0 : position >> 3, last ? position : 0, block.group_tile,
           row + run * runs.row_step);
  }
}

JAX_OPS_DEVICE void fetch_boxes(const Plan& plan, const Spans& spans, const device::TensorMap& map,
                                const Record& tile, int buffer, device::Mbarrier& mbarrier,
                                Team team) {
  each_box(plan, spans, tile, buffer, team,
           [&](void* box, int vector, int line, int plane, int volume) {
             mbarrier.add_bytes(2 * spans.box_pitch);
             mbarrier.tma_load(box, map, vector, line, plane, volume);
           });
}

JAX_OPS_DEVICE void store_boxes(const Plan& plan, const Spans& spans, const device::TensorMap& map,
                                const Record& tile, int buffer, Team team) {
  each_box(plan, spans, tile, buffer, team,
           [&](void* box, int vector, int line, int plane, int volume) {
             device::tma_store(box, map, vector, line, plane, volume);
           });
}

// Lines come as whole vectors, with whatever of the array lies around them.
JAX_OPS_DEVICE void fetch_lines(const Spans& spans, int64_t origin, int buffer,
                                device::Mbarrier& mbarrier, Team team) {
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
      mbarrier.add_bytes(2 * (whole - first));
      mbarrier.bulk_load(to + first, from + first, 2 * (whole - first));
    }
    JAX_OPS_ROLLED
    for (int at = most(first, whole); at < last; ++at)
      Pack<uint16_t, 1>::load(from + at).store_shared(to + at);
  }
}

// What lies before or after a line's whole vectors goes in up to three aligned pieces. Bit i of
// `sizes` asks for one of 2^i elements. They grow toward the vectors, and shrink away from them.
template <bool kGrowing>
JAX_OPS_DEVICE void store_pieces(const uint16_t* from, uint16_t* to, int sizes) {
  const auto piece = [&]<int kSize>(Pack<uint16_t, kSize> elements) {
    const int offset = sizes & (kGrowing ? kSize - 1 : kOctet - 2 * kSize);
    if (sizes & kSize) elements = elements.load_shared(from + offset);
    return [=] { elements.store_if(sizes & kSize, to + offset); };
  };
  const auto one = piece(Pack<uint16_t, 1>{});
  const auto two = piece(Pack<uint16_t, 2>{});
  const auto four = piece(Pack<uint16_t, 4>{});
  one(), two(), four();
}

JAX_OPS_DEVICE void store_lines(const Spans& spans, const Record& tile, int buffer, void* array,
                                Team team) {
  const Runs& runs = spans.runs;
  JAX_OPS_ROLLED
  for (int i = team.lane; i < line_count(spans); i += team.size) {
    const Line line(spans, skew_of(tile.result), i);
    const int left = int(spans.signal.length) - position_of(runs, tile.window, line.run),
              positions =
                  line.run * runs.row_step < tile.rows_left ? most(least(left, runs.length), 0) : 0;
    const int count = spans.unit               ? positions * spans.unit
                      : line.index < positions ? spans.channels
                                               : 0;
    const uint16_t* from = spans_of(spans, buffer) + line.staged;
    uint16_t* to = static_cast<uint16_t*>(array) + (tile.result & -kOctet) + line.start;
    // A line that ends before its first vector grows only as far as it can.
    int head = -line.start & (kOctet - 1);
    if (head > count) head &= head % 4 > count ? count > 0 : 3;
    const int whole = (count - head) & -kOctet;
    if (whole) device::bulk_store(to + head, from + head, 2 * whole);
    if (spans.aligned) continue;
    store_pieces<true>(from, to, head);
    store_pieces<false>(from + head + whole, to + head + whole, count - head - whole);
  }
}

}  // namespace jax_ops::dense::sm90_resident_16bit
