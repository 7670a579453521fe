#pragma once

#include "device/pack.cuh"
#include "ops/split/plan.h"

namespace jax_ops::split {

// Where each part lives and which column it starts at. Starts take 48 bits, since 2,048 entries
// of 16 bytes would not fit in a kernel's parameters.
template <int kCapacity>
class Table {
 public:
  Table(std::span<const Part> parts, int word_bytes) : count_(parts.size()) {
    int64_t start = 0;
    for (int i = 0; i <= count_; ++i) {
      start_low_[i] = static_cast<uint32_t>(start);
      start_high_[i] = static_cast<uint16_t>(start >> 32);
      if (i == count_) break;
      data_[i] = parts[i].data;
      start += parts[i].row_bytes / word_bytes;
    }
  }

  struct Entry {
    char* data;
    int64_t start, width;
  };

  JAX_OPS_DEVICE Entry entry(const Plan& plan, int part) const {
    if (plan.even)
      return {data_[part], part * plan.part_width.divisor(), plan.part_width.divisor()};
    return {data_[part], start(part), start(part + 1) - start(part)};
  }

  JAX_OPS_DEVICE int part_at(const Plan& plan, int64_t column) const {
    if (plan.even) return static_cast<int>(plan.part_width.quotient(column));
    int low = 0;
    for (int high = count_; high - low > 1;) {
      const int middle = (low + high) / 2;
      (start(middle) <= column ? low : high) = middle;
    }
    return low;
  }

 private:
  JAX_OPS_DEVICE int64_t start(int part) const {
    return int64_t{start_high_[part]} << 32 | start_low_[part];
  }

  int count_;
  char* data_[kCapacity] = {};
  uint32_t start_low_[kCapacity + 1] = {};
  uint16_t start_high_[kCapacity + 1] = {};
};

}  // namespace jax_ops::split
