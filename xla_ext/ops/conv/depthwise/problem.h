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

inline constexpr int kMaxSplit = 4;

// The neighbours of a fused call. Each is an array of its own or some channels of x, or of dx, and
// has no data if it was left out. A fused kernel reads and writes no other signal but the states.
struct FusedArrays : Arrays {
  Activation input_activation;
  Operand alpha, beta;  // of a snake; without a beta, alpha is that too
  // Backward, the residual is that of dinput, and dresidual gets a copy of dy.
  Signal input, input_gate, gate, residual;
  Signal dinput, dinput_gate, dgate, dresidual;
  // Part i of y, or of dy, has the channels from starts[i] on, and is indexed as if it had all.
  Signal parts[kMaxSplit];
  int64_t starts[kMaxSplit];
  reduce::SumPair snake_sums;  // dalpha and dbeta

  JAX_OPS_INLINE const Signal& part_of(int64_t channel) const {
    return parts[(channel >= starts[1]) + (channel >= starts[2]) + (channel >= starts[3])];
  }

  JAX_OPS_INLINE Sources sources() const { return {gate.data, residual.data}; }

  JAX_OPS_INLINE bool wants_inputs() const {
    return dinput.data || dinput_gate.data || dstate || snake_sums.of[0].data ||
           snake_sums.of[1].data;
  }
};

template <bool kFused>
using ArraysOf = std::conditional_t<kFused, FusedArrays, Arrays>;

// What a plan must know of them.
struct Fusion {
  bool exists;
  Activation::Kind input_activation;
  bool has_input_gate, has_gate;
  bool has_residual, has_split;
  // Every array and slice has a multiple of so many channels, up to 8, and none over `widest`.
  int alignment;
  int64_t widest;

  bool has_prologue() const { return input_activation || has_input_gate; }

  auto operator<=>(const Fusion&) const = default;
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
  Fusion fusion;
  Gpu gpu;

  bool is_fused() const { return fusion.exists; }
  bool is_backward() const { return makes_dx() || makes_sums(); }
  // Backward, any but a bare epilogue needs the forward sums again.
  bool recomputes() const { return is_backward() && (!is_bare || fusion.has_gate); }
  bool is_regular() const { return !has_state && !has_taps && !recomputes(); }
  bool makes_dx() const { return pass == Pass::kDgrad || pass == Pass::kBackward; }
  bool makes_sums() const { return pass == Pass::kWgrad || pass == Pass::kBackward; }

  auto operator<=>(const Problem&) const = default;
};

// What a step of decoding has besides. Every array but the states has an int32 for each row.
struct States {
  void* next_state;
  // With `indices`, both states are one pool of `slots`. A row whose index lies outside it has
  // none.
  Operand indices;
  int64_t slots;
  // A row whose two ids differ begins a segment.
  Operand segment_ids, initial_segment_ids;
};

struct Arguments {
  Convolution conv;
  Pass pass;
  FusedArrays arrays;
  States step;
  void* workspace;
  bool is_fused;

  // Backward, the kernel leaves the parameters' gradients in the plan's `parts`. One that adds to
  // them in place needs them `unrounded`.
  template <typename Launch>
  void split_k(device::Stream stream, int64_t parts, Launch launch, bool unrounded = false) const {
    const reduce::Partials partials(arrays.sums, parts, conv.type, workspace, unrounded);
    const int64_t taken =
        reduce::partial_bytes(parts, arrays.sums.of[0].count + arrays.sums.of[1].count, conv.type);
    const reduce::Partials snake(arrays.snake_sums, parts, conv.type,
                                 static_cast<char*>(workspace) + round_up(taken, kVectorBytes));
    FusedArrays staged = arrays;
    staged.sums = partials.staged(), staged.snake_sums = snake.staged();
    launch(staged);
    partials.finish(stream), snake.finish(stream);
  }
};

inline bool is_causal(const Convolution& conv) {
  return conv.stride == 1 && conv.pad == conv.reach() && conv.out_length == conv.length &&
         conv.channels == conv.out_channels;
}

// With so many causal taps or fewer, every kernel starts from the bias and adds the oldest input's
// product first. So an output has the same bits however its sequence was cut into calls.
inline constexpr int kSameBitsWidth = 4;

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

// The room that aligns the partial sums of a snake's parameters, behind the others.
inline constexpr int kSnakeSlack = 2 * kVectorBytes;

// Never more than 16 MiB, or than one unrounded copy of the sums if that is larger.
inline int64_t workspace_bytes(int64_t positions, int64_t sums, bool f64) {
  constexpr int64_t kMostBytes = 16 << 20, kSmallestPart = 64;  // the second in positions
  const Type type = f64 ? Type::kF64 : Type::kF32;
  const int64_t parts = clamped(positions / kSmallestPart, 1,
                                reduce::parts_that_fit(kMostBytes - kSnakeSlack, sums, type));
  return sums == 0 ? 0 : reduce::partial_bytes(parts, sums, type) + kSnakeSlack;
}

}  // namespace jax_ops::depthwise
