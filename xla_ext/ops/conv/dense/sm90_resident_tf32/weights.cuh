// The weights and biases as a block keeps them, with zeros for channels and outs past the last.
#pragma once

#include "ops/conv/dense/sm90_resident_tf32/tile.cuh"

namespace jax_ops::dense::sm90_resident_tf32 {

// In memory, the weights have a line for each out or, if kOutsInner, for each channel. Lanes take
// adjacent weights from each of a batch of lines.
template <int N, typename Reader, bool kOutsInner>
JAX_OPS_DEVICE void stage_weights(const Plan& plan, const Block& block) {
  constexpr int kBatch = 16, kConsumerThreads = kConsumers * kWarpgroupThreads;
  const Fprop& p = plan.fprop;
  const int terms = plan.chunks * plan.height, outs = int(p.outs) - block.first_column;
  const int length = (kOutsInner ? N : terms) * plan.taps.divisor(), lines = kOutsInner ? terms : N;
  const int inner_stride = kOutsInner ? p.at.out : p.at.channel,
            line_stride = kOutsInner ? p.at.channel : p.at.out;
  const float* weights = static_cast<const float*>(p.weight.data) +
                         block.instance * p.weight.instance_stride + block.group * p.at.group +
                         p.at.origin + block.first_column * p.at.out;
  int first = 0;
  JAX_OPS_ROLLED
  for (int i = device::thread_index();; i += kConsumerThreads) {
    while (i >= length) i -= length, first += kBatch;
    if (first >= lines) return;
    const auto [inner, tap] = plan.taps.divide(i);
    const int left = inner >= (kOutsInner ? outs : int(p.channels))
                         ? 0
                         : (kOutsInner ? int(p.channels) : outs) - first;
    const float* from =
        weights + (first * line_stride + inner * inner_stride + tap * int(p.at.tap));
    Pack<float, 1> values[kBatch] = {};
    JAX_OPS_UNROLL
    for (int j = 0; j < kBatch; ++j) values[j].load_if(j < left, from + j * line_stride);

    const int term = kOutsInner ? first : inner, within = term & (plan.height - 1);
    const int unit = term / unsigned{kTileRows} * plan.taps.divisor() + tap;
    float* to = shared_at<float>(plan.weights_offset + unit * plan.unit_bytes) +
                (Reader::quad_of(within) * (N + 1) + (kOutsInner ? inner : first)) * kQuad;
    JAX_OPS_UNROLL
    for (int j = 0; j < kBatch / kQuad; ++j) {
      Quad quad;
      JAX_OPS_UNROLL
      for (int e = 0; e < kQuad; ++e) {
        const int line = kOutsInner ? Reader::term_of(j, e) : j * kQuad + e;
        quad.words[e] = device::round_tf32(values[line].words[0]);
        if (!kOutsInner)
          device::write_shared<4>(to + line * kQuad + Reader::place_of(within), quad.words + e);
      }
      if (kOutsInner) quad.store_shared(to + j * (N + 1) * kQuad);
    }
  }
}

template <int N, typename Reader>
JAX_OPS_DEVICE void stage_parameters(const Plan& plan, const Block& block) {
  constexpr int kLine = 128 / sizeof(float);
  const Fprop& p = plan.fprop;
  const int me = device::thread_index(), out = block.first_column + me;
  // Between them, the blocks bring all of the group's weights to L2 at once.
  if (const int64_t line = int64_t{block.split} + me * plan.splits; line * kLine < p.at.group)
    device::prefetch(static_cast<const float*>(p.weight.data) +
                     block.instance * p.weight.instance_stride + block.group * p.at.group +
                     line * kLine);
  const float bias = me < N && out < p.outs
                         ? load_bias<float>(p.epilogue, block.instance, block.group * p.outs + out)
                         : 0;
  p.at.out < p.at.channel ? stage_weights<N, Reader, true>(plan, block)
                          : stage_weights<N, Reader, false>(plan, block);
  if (me < N) shared_at<float>(plan.biases_offset)[me] = bias;
  device::fence_proxy_async();
}

}  // namespace jax_ops::dense::sm90_resident_tf32
