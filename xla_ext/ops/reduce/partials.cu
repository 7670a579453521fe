#include "device/launch.cuh"
#include "ops/reduce/finish.cuh"

namespace jax_ops::reduce {

Partials::Partials(SumPair results, int64_t parts, Type element, void* workspace, bool unrounded)
    : results_(results), staged_(results), parts_(parts), element_(element), direct_(parts == 1) {
  for (const Sums& sums : results.of) {
    if (unrounded && sums.data && sums.type != accumulator_type(element)) direct_ = false;
  }
  char* next = static_cast<char*>(workspace);
  for (int i = 0; i < 2; ++i) {
    if (!results_.of[i].data) results_.of[i].count = 0;
    if (direct_ || !results_.of[i].data) continue;
    staged_.of[i] = {next, accumulator_type(element), results_.of[i].count};
    next += round_up(parts * results_.of[i].count * accumulator_bytes(element), kVectorBytes);
  }
}

void Partials::finish(device::Stream stream) const {
  if (direct_ || !(results_.of[0].data || results_.of[1].data)) return;
  const auto run = [&]<typename Acc>(Acc) {
    using Kernel = Finish<Acc>;
    const int64_t widest = most(results_.of[0].count, results_.of[1].count);
    const int rows = clamped(ceil_pow2(ceil_div(parts_, Kernel::kBatch)), 1, 256);
    const int columns = least(ceil_pow2(widest), most<int64_t>(256 / rows, 4));
    const int first = ceil_div(results_.of[0].count, columns), threads = rows * columns;
    const Kernel kernel{
        results_,
        {static_cast<Acc*>(staged_.of[0].data), static_cast<Acc*>(staged_.of[1].data)},
        parts_,
        first,
        ceil_log2(columns)};
    device::launch(
        stream,
        {first + ceil_div(results_.of[1].count, columns), threads, threads * int{sizeof(Acc)}},
        kernel);
  };
  element_ == Type::kF64 ? run(double{}) : run(float{});
}

}  // namespace jax_ops::reduce
