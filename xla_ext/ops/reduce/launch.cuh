// Sums whatever a Source yields, so that an operator can fuse its own arithmetic into a reduction.
//
// A Source has:
//   Element      the type of the arrays it reads
//   kSums        how many values it yields for each element: 1 or 2
//   kLoads       how many Loaded vectors a thread has room for
//   Loaded<N>    N elements in flight
//   load_fixed<kOutputs>(offset)
//                what is the same for all terms of the kOutputs (1 or N) adjacent sums that begin
//                at `offset`
//   load<N>(offset, count)
//   evaluate<N>(loaded, fixed, offset, first, last, values)
//                fills values[kSums][N]; it sees each element once in [first, last), so it may
//                also write full-size results
#pragma once

#include "device/launch.cuh"
#include "ops/reduce/columns.cuh"
#include "ops/reduce/long_rows.cuh"
#include "ops/reduce/rows.cuh"

namespace jax_ops::reduce {

template <typename Source>
void launch_sums(device::Stream stream, const Plan& plan, const Source& source,
                 const SumPair& sums) {
  constexpr int kVector = kVectorOf<typename Source::Element>;
  switch (plan.variant) {
    case Variant::kLongRows:
      return device::launch(stream, plan.grid, LongRows<Source>{sums, plan, source});
    case Variant::kRows:
      // Beside a Source's own arithmetic the tests for ragged rows are not worth another kernel.
      return device::launch(stream, plan.grid,
                            Rows<Source, (Source::kSums > 1)>{sums, plan, source});
    case Variant::kRaggedRows:
      return device::launch(stream, plan.grid, Rows<Source, true>{sums, plan, source});
    case Variant::kColumns:
      return device::launch(stream, plan.grid, Columns<Source, kVector>{sums, plan, source});
    case Variant::kScalarColumns:
      return device::launch(stream, plan.grid, Columns<Source, 1>{sums, plan, source});
  }
}

}  // namespace jax_ops::reduce
