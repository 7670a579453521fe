#include "device/launch.cuh"
#include "ops/split/direct.cuh"
#include "ops/split/shifted.cuh"
#include "ops/split/staged.cuh"

namespace jax_ops::split {

void launch(device::Stream stream, Direction direction, const Plan& plan,
            std::span<const Part> parts) {
  visit_flag(parts.size() <= kFewParts, [&]<typename Few>(Few) {
    constexpr int kCapacity = Few::value ? kFewParts : kManyParts;
    const Table<kCapacity> table(parts, plan.word_bytes);
    if (plan.variant == Variant::kShifted)
      return device::launch(stream, plan.grid, Shifted<kCapacity>{plan, direction, table});
    if (plan.variant == Variant::kDirect) {
      return device::launch(
          stream, plan.grid,
          Direct<kCapacity>{plan, direction, ceil_log2(plan.tile_columns), table});
    }
    visit_word(plan.word_bytes, [&]<typename Word>(Word) {
      device::launch(stream, plan.grid, Staged<Word, kCapacity>{plan, direction, table});
    });
  });
}

}  // namespace jax_ops::split
