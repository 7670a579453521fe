// Sums that several blocks share. Each block writes its own partial sum to the workspace, and a
// second kernel adds them in a fixed order: no atomics, and the same bits on every run.
#pragma once

#include <compare>

#include "base/integer.h"
#include "base/types.h"
#include "device/runtime.h"

namespace jax_ops::reduce {

// `count` sums, or an array [parts, count] of partial ones. Null if nobody wants them.
struct Sums {
  void* data = nullptr;
  Type type = Type::kF32;
  int64_t count = 0;

  auto operator<=>(const Sums&) const = default;
};

// Up to two results of one kernel: both bounds of a clip, or a weight and a bias.
struct SumPair {
  Sums of[2];

  auto operator<=>(const SumPair&) const = default;
};

// The workspace for `parts` parts of `count` sums in all, with a vector to align the second result.
constexpr int64_t partial_bytes(int64_t parts, int64_t count, Type element) {
  return parts * count * accumulator_bytes(element) + kVectorBytes;
}

// The most parts of `count` sums in all that fit in a workspace; one part needs none.
constexpr int64_t parts_that_fit(int64_t workspace_bytes, int64_t count, Type element) {
  const int64_t part = most<int64_t>(count, 1) * accumulator_bytes(element);
  return most<int64_t>((workspace_bytes - kVectorBytes) / part, 1);
}

class Partials {
 public:
  // `unrounded` is for a kernel that adds to its sums in place, and so needs them as accumulated.
  Partials(SumPair results, int64_t parts, Type element, void* workspace, bool unrounded = false);

  // Where the first kernel writes: the results themselves if no second kernel is needed.
  const SumPair& staged() const { return staged_; }

  void finish(device::Stream stream) const;

 private:
  SumPair results_, staged_;
  int64_t parts_;
  Type element_;
  bool direct_;
};

}  // namespace jax_ops::reduce
