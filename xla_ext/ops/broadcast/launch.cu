#include "device/launch.cuh"
#include "ops/broadcast/broadcast.cuh"
#include "ops/broadcast/slabs.cuh"

namespace jax_ops::broadcast {

void launch(device::Stream stream, const Plan& plan, const void* x, void* y) {
  visit_word(plan.word_bytes, [&]<typename Word>(Word) {
    if (plan.slabs)
      return device::launch(
          stream, plan.grid,
          FillSlabs<Word>{static_cast<const Word*>(x), static_cast<Word*>(y), *plan.slabs});
    device::launch(stream, plan.grid,
                   Broadcast<Word>{static_cast<const Word*>(x), static_cast<Word*>(y), plan});
  });
}

}  // namespace jax_ops::broadcast
