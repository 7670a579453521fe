// The two implicit matrix multiplications that every dense pass comes down to: fprop, to which
// dgrad lowers, and wgrad.
#pragma once

#include <optional>
#include <vector>

#include "ops/conv/family.h"
#include "ops/reduce/partials.h"

namespace jax_ops::dense {

// Window t of x is the positions t * stride + tap * dilation - pad. `channels` and `outs` are those
// of one group.
struct Windows {
  Signal x;
  int64_t instances, batch, groups, channels, outs, taps, count;
  int64_t stride, dilation, pad;
  Type type;
  int element_bytes;
  bool exact;           // float32 may not be rounded to TF32
  Activation prologue;  // of x, as it is read; it leaves a zero as it is

  auto operator<=>(const Windows&) const = default;
};

// Each window, times the weights of an out and a phase, is the element of y at position
// t * out_stride + phase + out_offset, if there is one.
struct Fprop : Windows {
  struct WeightStrides {
    int64_t origin, group, out, phase, channel, tap;

    auto operator<=>(const WeightStrides&) const = default;
  };

  Signal y;
  void* preactivation;  // y before the activation, if wanted
  Operand weight;
  WeightStrides at;
  int64_t phases, out_stride, out_offset;
  int64_t short_phases;  // the last so many have no first tap; not all kernels take any
  Epilogue epilogue;
  // If not 0, there is one true out, and `outs` are its taps: its result t is the sum over them of
  // window t + out * fold.
  int64_t fold;
  Sources sources;

  auto operator<=>(const Fprop&) const = default;
};

// The sum of each window times dy at its position, and the sum of dy.
struct Wgrad : Windows {
  Signal dy;
  reduce::SumPair
      sums;  // [instances, groups * outs, channels, taps] and [instances, groups * outs]

  auto operator<=>(const Wgrad&) const = default;
};

// Takes dy back through the layer's `activation` as it is read. The `preactivation` is like dy.
struct Pullback {
  const void* preactivation;
  Activation activation;

  JAX_OPS_INLINE explicit operator bool() const { return preactivation; }

  auto operator<=>(const Pullback&) const = default;
};

// What a plan depends on. Its arrays only say which exist, and their types. In a dgrad or a
// backward pass, `fprop` is the convolution from dx to dy, but its prologue is that of dy and its
// sources are like dx.
struct Problem {
  Pass pass;
  Fprop fprop;
  Wgrad wgrad;
  int64_t workspace_bytes;
  Gpu gpu;
  Pullback pullback;  // in a backward pass and its steps

  bool has_prologue() const {
    return pullback || wgrad.prologue || (pass != Pass::kWgrad && fprop.prologue);
  }
  bool is_fused() const { return has_prologue() || (pass != Pass::kWgrad && fprop.sources); }

  // How many blocks may share a sum of the wgrad.
  int64_t max_splits() const {
    if (pass < Pass::kWgrad) return INT32_MAX;
    return reduce::parts_that_fit(workspace_bytes, wgrad.sums.of[0].count + wgrad.sums.of[1].count,
                                  wgrad.type);
  }

  auto operator<=>(const Problem&) const = default;
};

// The same with the arrays themselves.
struct Arguments {
  Fprop fprop;
  Wgrad wgrad;
  void* workspace;
  Pullback pullback;

  // Calls launch(sums), whose kernel leaves the wgrad's sums, if there are any, in `splits` parts.
  template <typename Launch>
  void split_k(device::Stream stream, int64_t splits, Launch launch) const {
    const reduce::Partials partials(wgrad.sums, splits, fprop.type, workspace);
    launch(partials.staged());
    partials.finish(stream);
  }
};

// A convolution in `groups` groups, which has no arrays yet.
Fprop fprop_of(const Convolution& conv, int64_t groups);

// The same with its taps as outs, if it has one out. Tensor cores make eight for the price of one,
// and x is then read once instead of once for each tap.
std::optional<Fprop> folded(const Fprop& p);

// A convolution's dgrad, as fprops that between them write every position of x. None has a zero
// weight, which would spread a NaN.
std::vector<Fprop> dgrad_phases(const Fprop& forward);

// The same as one fprop, if it is two that differ by a tap.
std::optional<Fprop> dgrad_at_once(const Fprop& forward);

// Room for packed weights, and for the partial sums of a wgrad.
int64_t fprop_workspace_bytes(int64_t groups, int64_t outs, int64_t channels, int64_t taps,
                              int element_bytes);
int64_t wgrad_workspace_bytes(int64_t windows, int64_t sums, bool f64);

}  // namespace jax_ops::dense
