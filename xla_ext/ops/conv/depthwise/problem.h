// A depthwise convolution's pass, as its plans and its kernels see it.
#pragma once

#include <optional>

#include "ops/conv/family.h"
#include "ops/reduce/partials.h"

namespace jax_ops::depthwise {

// `state` holds the `pad` inputs before x. `taps` is [batch, out_length]: how many of each
// window's last taps count. It is uint8, or int32 for kernels wider than 255.
struct Arrays {
  Operand x, weight, state, taps, dy;
  Epilogue epilogue;
  void *y, *dx, *dstate;
  reduce::SumPair sums;  // dweight and dbias
};

// What a plan depends on. One kernel serves dgrad, wgrad and the backward pass, which has both.
struct Problem : Convolution {
  Pass pass;
  Type weight_type;
  bool is_empty;  // every result is, or is a sum of nothing
  bool is_bare;   // the epilogue
  bool has_state, has_taps;
  bool shares_signal;  // some instances read the same x or dy
  int64_t max_parts;   // of the parameter gradients, as the workspace allows

  bool is_backward() const { return makes_dx() || makes_sums(); }
  // Backward, any but a bare epilogue needs the forward sums again.
  bool recomputes() const { return is_backward() && !is_bare; }
  bool is_regular() const { return !has_state && !has_taps && !recomputes(); }
  bool makes_dx() const { return pass == Pass::kDgrad || pass == Pass::kBackward; }
  bool makes_sums() const { return pass == Pass::kWgrad || pass == Pass::kBackward; }

  auto operator<=>(const Problem&) const = default;
};

struct Arguments {
  Convolution conv;
  Pass pass;
  Arrays arrays;
  void *next_state, *workspace;

  // Backward, the kernel leaves the parameters' gradients in the plan's `parts`. One that adds to
  // them in place needs them `unrounded`.
  template <typename Launch>
  void split_k(device::Stream stream, int64_t parts, Launch launch, bool unrounded = false) const {
    const reduce::Partials partials(arrays.sums, parts, conv.type, workspace, unrounded);
    Arrays staged = arrays;
    staged.sums = partials.staged();
    launch(staged);
    partials.finish(stream);
  }
};

inline bool is_causal(const Convolution& conv) {
  return conv.stride == 1 && conv.pad == conv.reach() && conv.out_length == conv.length &&
         conv.channels == conv.out_channels;
}

// Whether a backward pass over `extent` positions would spend its time between the inputs and the
// outputs, where a huge padding or dilation leaves nothing to do.
inline bool is_mostly_gap(const Convolution& conv, int64_t extent) {
  return extent > 2 * (conv.length + conv.out_length) + 1024;
}

// Past this a tile has too few runs, and their lanes share too few banks.
inline constexpr int64_t kMaxTiledStride = 16;

// Many kernels count in 32 bits, and take neither float64 nor a multiplier.
inline constexpr int64_t kMaxInt = INT32_MAX / 2;

inline bool is_plain(const Problem& conv) {
  return conv.pass != Pass::kStep && conv.type != Type::kF64 &&
         conv.channels == conv.out_channels && conv.batch > 0 && conv.length > 0 &&
         conv.out_length > 0;
}

inline constexpr int kSpan = 8;  // the inputs that a lane holds, with channels first
// Work is spread more thinly until the grid has this many warps.
inline constexpr int64_t kBusyWarps = 4224;

// Never more than 16 MiB, or than one unrounded copy of the sums if that is larger.
inline int64_t workspace_bytes(int64_t positions, int64_t sums, bool f64) {
  constexpr int64_t kMostBytes = 16 << 20, kSmallestPart = 64;  // the second in positions
  const Type type = f64 ? Type::kF64 : Type::kF32;
  const int64_t parts =
      clamped(positions / kSmallestPart, 1, reduce::parts_that_fit(kMostBytes, sums, type));
  return sums == 0 ? 0 : reduce::partial_bytes(parts, sums, type);
}

}  // namespace jax_ops::depthwise
