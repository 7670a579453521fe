// Integer arithmetic shared by plans and kernels.
#pragma once

#include <cstdint>

#include "base/portable.h"

namespace jax_ops {

// The widest access a thread makes, and the least alignment that XLA gives a buffer on a GPU.
inline constexpr int kVectorBytes = 16;
inline constexpr int kWarp = 32;

template <typename T>
JAX_OPS_INLINE constexpr T least(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
JAX_OPS_INLINE constexpr T most(T a, T b) {
  return a < b ? b : a;
}

// `low` wins when the bounds cross.
JAX_OPS_INLINE constexpr int64_t clamped(int64_t value, int64_t low, int64_t high) {
  return most(least(value, high), low);
}

JAX_OPS_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
JAX_OPS_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

constexpr int ceil_log2(int64_t n) {
  int bits = 0;
  while (bits < 63 && (int64_t{1} << bits) < n) ++bits;
  return bits;
}

constexpr int64_t ceil_pow2(int64_t n) { return int64_t{1} << ceil_log2(n); }

// Division by a run-time constant as a multiplication and a shift (Granlund and Montgomery).
// Exact for every non-negative `Int`.
template <typename Int>
class BasicDivider {
 public:
  BasicDivider() = default;

  // An empty extent is never divided by, so zero is taken as one.
  explicit BasicDivider(int64_t divisor)
      : divisor_(static_cast<Int>(most<int64_t>(divisor, 1))), shift_(ceil_log2(divisor_)) {
    const uint64_t excess = (uint64_t{1} << shift_) - divisor_;
    magic_ = static_cast<Int>((static_cast<unsigned __int128>(excess) << kBits) / divisor_ + 1);
  }

  struct Result {
    Int quotient, remainder;
  };

  JAX_OPS_INLINE Int divisor() const { return divisor_; }

  JAX_OPS_INLINE Int quotient(Int n) const {
    if constexpr (kBits == 32) {
      const uint64_t product = uint64_t{static_cast<uint32_t>(n)} * static_cast<uint32_t>(magic_);
      return (static_cast<uint32_t>(product >> 32) + static_cast<uint32_t>(n)) >> shift_;
    } else {
      const auto product =
          static_cast<unsigned __int128>(static_cast<uint64_t>(n)) * static_cast<uint64_t>(magic_);
      return (static_cast<uint64_t>(product >> 64) + static_cast<uint64_t>(n)) >> shift_;
    }
  }

  JAX_OPS_INLINE Result divide(Int n) const {
    const Int q = quotient(n);
    return {q, n - q * divisor_};
  }

  // How many of 0, divisor, 2 * divisor, ... lie below `limit`, which may be negative.
  JAX_OPS_INLINE Int steps_below(Int limit) const {
    return quotient(most<Int>(limit, 0) + divisor_ - 1);
  }

 private:
  static constexpr int kBits = 8 * sizeof(Int);
  Int divisor_ = 1;
  int shift_ = 0;
  Int magic_ = 1;
};

using Divider = BasicDivider<int64_t>;
using SmallDivider = BasicDivider<int32_t>;

}  // namespace jax_ops
