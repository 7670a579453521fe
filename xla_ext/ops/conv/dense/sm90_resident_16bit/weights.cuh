// The weights and biases as a block keeps them, with zeros for channels and outs past the last.
#pragma once

#include "ops/conv/dense/sm90_resident_16bit/tile.cuh"

namespace jax_ops::dense::sm90_resident_16bit {

// A thread takes a pair of channels of an out, tap by tap. The weights are W, and are kept as T.
template <typename T, typename W>
JAX_OPS_DEVICE void stage_weights(const Plan& plan, int64_t origin, Team team) {
  constexpr int kBatch = 4, kLine = 128 / sizeof(W);
  const FpropPlan& p = plan.fprop;
  const W* weights = static_cast<const W*>(p.weight.data) + origin;
  if (team.lane * kLine < plan.groups * p.group_stride)
    device::prefetch(weights + team.lane * kLine);
  const int slots = p.columns + 1;
  const bool outs_inner = p.out_stride < p.channel_stride;
  JAX_OPS_ROLLED
  for (int i = team.lane; i < plan.groups * p.columns * p.steps_of_tap * kOctet; i += team.size) {
    const auto [lines_before, inner] = p.inner.divide(i);
    const auto [group, outer] = p.outer.divide(lines_before);
    const int out = outs_inner ? inner : outer, pair = outs_inner ? outer : inner;
    const int channels = out < p.outs ? p.channels - 2 * pair : 0;
    const W* from =
        weights + (group * p.group_stride + out * p.out_stride + 2 * pair * p.channel_stride);
    T* to = shared_at<T>(p.weights_offset + group * p.group_bytes) +
            (pair / 4 * slots + out) * kOctet + pair % 4 * 2;
    JAX_OPS_ROLLED
    for (int tap = 0; tap < p.taps; tap += kBatch, from += kBatch) {
      Pack<W, 1> values[kBatch][2] = {};
      JAX_OPS_UNROLL
      for (int j = 0; j < 2 * kBatch; ++j)
        values[j / 2][j % 2].load_if(j % 2 < channels && tap + j / 2 < p.taps,
                                     from + j % 2 * p.channel_stride + j / 2);
      JAX_OPS_UNROLL
      for (int j = 0; j < kBatch; ++j) {
        const float both[] = {values[j][0][0], values[j][1][0]};
        if (tap + j < p.taps)
          Pack<T, 2>::of(both).store_shared(to + p.tap_steps[tap + j] * slots * kStepChannels);
      }
    }
  }
}

template <typename T>
JAX_OPS_DEVICE void stage_parameters(const Plan& plan, Team team) {
  const FpropPlan& p = plan.fprop;
  const Block block(plan);
  const int first_group = block.group_tile * plan.groups;
  // Of every sixteen, the four biases of a lane's sums are adjacent.
  const int out = (team.lane & ~14) | (team.lane & 2) << 2 | (team.lane & 12) >> 1;
  const float bias = out < plan.groups * p.outs
                         ? load_bias<float>(p.epilogue, block.instance, first_group * p.outs + out)
                         : 0;
  const int64_t origin =
      block.instance * p.weight.instance_stride + int64_t{first_group} * p.group_stride;
  if (p.weight.type == Type::kF16) stage_weights<T, f16>(plan, origin, team);
  if (p.weight.type == Type::kBF16) stage_weights<T, bf16>(plan, origin, team);
  if (p.weight.type == Type::kF32) stage_weights<T, float>(plan, origin, team);
  if (out < plan.groups * p.columns) shared_at<float>(p.biases_offset)[team.lane] = bias;
  device::fence_proxy_async();
}

}  // namespace jax_ops::dense::sm90_resident_16bit
