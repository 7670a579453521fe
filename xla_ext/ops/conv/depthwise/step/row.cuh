#pragma once

#include "device/pack.cuh"
#include "ops/conv/depthwise/problem.h"

namespace jax_ops::depthwise::step {

// Where a batch row's state lies, and whether it counts.
struct Row {
  int64_t slot;
  bool has_slot, continues;

  JAX_OPS_DEVICE static Row at(const States& step, int instance, int64_t row, bool exists) {
    const auto read = [&](const Operand& array) {
      Pack<int32_t, 1> value{};
      value.load_if(exists && array.data, array.of<int32_t>(instance) + row);
      return value[0];
    };
    const int32_t index = read(step.indices);
    const bool continues = read(step.segment_ids) == read(step.initial_segment_ids);
    const int64_t slot = step.indices.data ? index : row;
    return {slot, exists && 0 <= slot && slot < step.slots, continues};
  }

  JAX_OPS_DEVICE bool has_history() const { return has_slot && continues; }
};

}  // namespace jax_ops::depthwise::step
