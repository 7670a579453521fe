#pragma once

#include "device/boxes.cuh"
#include "ops/conv/dense/common/plan.h"

namespace jax_ops::dense {

struct BoxShape {
  int line_bytes, lines;
  bool swizzled = false, rounded = false;
};

// The planes have `channels` each, so a box gets zeros past the last of them.
inline device::TensorMap map_of(const Signal& signal, int element_bytes, int64_t channels,
                                int64_t planes, int64_t rows, BoxShape box) {
  const bool last = signal.channels_last();
  const auto bytes = [&](int64_t elements) { return uint64_t(elements * element_bytes); };
  return device::make_tensor_map(
      {signal.data,
       {bytes(last ? channels : signal.length), uint64_t(last ? signal.length : channels),
        uint64_t(planes), uint64_t(rows)},
       {bytes(last ? signal.position_stride : signal.channel_stride),
        bytes(channels * signal.channel_stride), bytes(signal.batch_stride)},
       box.line_bytes,
       box.lines,
       box.swizzled,
       box.rounded});
}

// With a plane for each group.
inline device::TensorMap map_of(const Windows& w, const Signal& signal, int64_t channels,
                                BoxShape box) {
  return map_of(signal, w.element_bytes, channels, w.groups,
                (signal.instance_stride ? w.instances : 1) * w.batch, box);
}

// Settles how `signal` is copied: by the plan's boxes, `times` over, if it has any and the device
// can, and by pieces if not.
inline void use_boxes(BlockPlan& block, BoxPlan& boxes, int times, bool possible,
                      device::TensorMap& map, const Windows& w, const Signal& signal,
                      int64_t channels) {
  if (!possible || boxes.count == 0) {
    boxes = {}, block.has_pieces = true;
    return;
  }
  block.boxed_bytes += times * boxes.count * boxes.bytes;
  map = map_of(w, signal, channels,
               {boxes.bytes / boxes.height, boxes.height, boxes.vectors != 0, boxes.rounded});
}

}  // namespace jax_ops::dense
