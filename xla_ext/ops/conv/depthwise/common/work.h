// The one model of time that all depthwise kernels share. Each has rates of its own.
#pragma once

#include "ops/conv/depthwise/common/plan.h"
#include "ops/conv/rates.h"

namespace jax_ops::depthwise {

// A block takes `slots` pairs of a position and a channel, idle lanes and halos included, with
// `taps` for each. `awkward` counts what else slows this kernel, for each slot.
inline Work work_of(const Problem& conv, const KernelRates& rates, const BlockPlan& plan,
                    double slots, double taps, double awkward) {
  const auto& k = conv.is_backward() ? rates.backward : rates.fprop;
  const int products =
      conv.is_backward() ? conv.makes_dx() + conv.makes_sums() + conv.recomputes() : 1;
  const bool is_ragged =
      (conv.channels_last ? conv.channels : conv.length) * conv.element_bytes % kVectorBytes;
  const double slot =
      k.slot + k.f32 * (conv.element_bytes == 4) + k.ragged * is_ragged + k.row / conv.out_length +
      k.dx * conv.makes_dx() + k.tap * taps * products +
      k.epilogue * (!conv.is_bare + conv.fusion.has_prologue() + conv.fusion.has_gate) +
      k.awkward * awkward;
  const double issue =
      ceil_div(plan.grid.blocks, conv.gpu.multiprocessors) * (k.block + slots * slot);
  const double bytes = 1.0 * conv.instances * conv.batch * conv.element_bytes *
                       (conv.channels * conv.length * (1 + (conv.pass == Pass::kBackward)) +
                        conv.out_channels * conv.out_length);
  return {k.launch + k.finish * (conv.makes_sums() && plan.parts > 1) +
              k.latency * slots / plan.grid.threads * slot,
          {issue, k.byte * bytes}};
}

}  // namespace jax_ops::depthwise
