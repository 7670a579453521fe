#include "device/launch.cuh"
#include "ops/broadcast/broadcast.cuh"

namespace jax_ops::broadcast {

void launch(device::Stream stream, const Plan& plan, const void* x, void* y) {
  visit_word(plan.word_bytes, [&]<typename Word>(Word) {
    device::launch(stream, plan.grid,
                   Broadcast<Word>{static_cast<const Word*>(x), static_cast<Word*>(y), plan});
  });
}

}  // namespace jax_ops::broadcast
