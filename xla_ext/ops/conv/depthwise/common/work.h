// The one model of time that all depthwise kernels share. Each has rates of its own.
#pragma once

#include "ops/conv/depthwise/problem.h"
#include "ops/conv/rates.h"

namespace jax_ops::depthwise {

// The grid takes `slots` pairs of a position and a channel, idle lanes and halos included, with
// `taps` for each. `awkward` counts what else slows this kernel, for each slot.
inline Work work_of(const Problem& conv, const KernelRates& rates, device::Grid grid, int64_t parts,
                    double slots, double taps, double awkward = 0) {
  const auto& k = conv.is_backward() ? rates.backward : rates.fprop;
  const bool is_activated = conv.activation.kind != Activation::kNone;
  const int products = conv.is_backward() ? conv.makes_dx() + conv.makes_sums() + is_activated : 1;
  const double slot = k.slot + (conv.element_bytes == 4) * k.wide_slot + k.tap * taps * products +
                      k.activation * is_activated + k.awkward * awkward;
  const double blocks = ceil_div(grid.blocks, kNominalMultiprocessors),
               threads = 1.0 * grid.blocks * grid.threads;
  const double issue = blocks * (k.block + k.thread * grid.threads + slots / grid.blocks * slot);
  const double bytes = 1.0 * conv.instances * conv.batch * conv.element_bytes *
                       (conv.channels * conv.length * (1 + (conv.pass == Pass::kBackward)) +
                        conv.out_channels * conv.out_length);
  return {
      k.launch + k.finish * (conv.makes_sums() && parts > 1) + k.latency * slots / threads * slot,
      {issue, k.byte * bytes}};
}

}  // namespace jax_ops::depthwise
