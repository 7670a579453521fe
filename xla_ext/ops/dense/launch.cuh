#pragma once

#include "device/boxes.cuh"
#include "ops/dense/plan.h"

namespace jax_ops::dense {

// Settles how `signal` is copied: by the plan's boxes, `times` over, if it has any and the device
// can, and by pieces if not.
inline void use_boxes(BlockPlan& block, BoxPlan& boxes, int times, bool possible,
                      device::BoxMap& map, const Windows& w, const Signal& signal,
                      int64_t channels) {
  if (!possible || boxes.count == 0) {
    boxes.count = 0, block.has_pieces = true;
    return;
  }
  block.boxed_bytes += times * boxes.count * boxes.bytes;
  const bool last = signal.channels_last();
  const auto bytes = [&](int64_t elements) { return uint64_t(elements * w.element_bytes); };
  map = device::make_map(
      {signal.data,
       {bytes(last ? channels : signal.length), uint64_t(last ? signal.length : channels),
        uint64_t(w.sets), uint64_t((signal.group_stride ? w.groups : 1) * w.batch)},
       {bytes(last ? signal.position_stride : signal.channel_stride),
        bytes(channels * signal.channel_stride), bytes(signal.batch_stride)},
       boxes.bytes / boxes.height,
       boxes.height,
       boxes.vectors != 0});
}

}  // namespace jax_ops::dense
