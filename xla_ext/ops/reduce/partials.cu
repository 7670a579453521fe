#include "device/launch.cuh"
#include "ops/reduce/finish.cuh"

namespace jax_ops::reduce {
namespace {

constexpr int64_t kFewSums = 132;
// With fewer, one wave of threads holds them all anyway.
constexpr int64_t kManyPartials = 1 << 18;

}  // namespace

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
  const int64_t counts[] = {results_.of[0].count, results_.of[1].count},
                widest = most(counts[0], counts[1]);
  const bool has_many = parts_ * widest >= kManyPartials;
  const auto run = [&]<typename Acc, int N>(Pack<Acc, N>) {
    using Kernel = Finish<Acc, N>;
    // With many partials, idle threads would hold up further blocks.
    const int64_t batches = ceil_div(parts_, Kernel::kBatch);
    const int rows = clamped(has_many ? batches : ceil_pow2(batches), 1, 256);
    // Few sums get a small block each, whose rows add up sooner.
    const int columns = least<int64_t>(
        ceil_pow2(widest / N), most<int64_t>(ceil_pow2(256 / rows), widest > kFewSums ? 4 : 1));
    const int first = ceil_div(counts[0], N * columns), threads = rows * columns;
    const Kernel kernel{
        results_,
        {static_cast<Acc*>(staged_.of[0].data), static_cast<Acc*>(staged_.of[1].data)},
        parts_,
        first,
        ceil_log2(columns)};
    device::launch(
        stream, {first + ceil_div(counts[1], N * columns), threads, threads * N * int{sizeof(Acc)}},
        kernel);
  };
  if (element_ == Type::kF64) return run(Pack<double, 1>{});
  const bool has_vectors = (counts[0] | counts[1]) % 4 == 0 && has_many;
  has_vectors ? run(Pack<float, 4>{}) : run(Pack<float, 1>{});
}

}  // namespace jax_ops::reduce
