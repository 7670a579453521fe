#pragma once

#include "ops/conv/depthwise/tiled/block.cuh"

namespace jax_ops::depthwise::tiled {

// A thread makes a run of adjacent outputs of one channel, from each phase of x in turn.
template <typename T, int kChannelsLast>
struct FpropKernel {
  static constexpr int kThreads = kBlockThreads, kMinBlocks = 3;
  using Block = TiledBlock<T, kChannelsLast>;
  static constexpr int kRun = Block::kRun;

  Convolution conv;
  Plan plan;
  Arrays arrays;

  JAX_OPS_DEVICE void operator()() const {
    const Block block(conv, plan, arrays);
    const int stride = conv.stride, phases = least<int>(stride, conv.width);
    JAX_OPS_ROLLED
    for (int index = block.part; index < plan.tiles; index += plan.parts) {
      const auto tile = block.tile(index);
      const auto x = block.inputs(plan.x, tile, arrays.x.instance_stride);
      const auto y = block.outputs(tile, true);
      x.load(arrays.x.data);
      if (index == block.part) block.stage_parameters(true);
      await_spans();

      JAX_OPS_ROLLED
      for (int run = device::thread_index(); run < plan.runs.count; run += device::thread_count()) {
        const auto task = block.task(plan.runs, run);
        const int out = task.channel, output = task.piece * kRun;
        if (out >= block.outs || tile.output + output >= plan.end) continue;
        float sums[kRun];
        JAX_OPS_UNROLL
        for (int i = 0; i < kRun; ++i) sums[i] = block.bias(out);
        const int channel = plan.multiplier.quotient(out);
        JAX_OPS_ROLLED
        for (int phase = 0; phase < phases; ++phase)
          block.filter(x.at(channel, output * stride + phase, stride), out, phase, sums);
        const auto store = [&](void*, const float*) { y.at(out, output, 1).write(sums); };
        finish<kRun>(arrays.epilogue, sums, store, arrays.y);
      }
      device::sync_block();
      y.store(arrays.y);
    }
  }
};

}  // namespace jax_ops::depthwise::tiled
