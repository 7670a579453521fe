// How to sum an array over any set of its axes.
#pragma once

#include "base/slabs.h"
#include "ops/reduce/partials.h"

namespace jax_ops::reduce {

inline constexpr int kColumnThreads = 256;

// A kernel that makes two sums at once needs more registers for each thread.
constexpr int max_row_threads(int results) { return results == 1 ? 1024 : 256; }
constexpr int column_blocks(int results) { return results == 1 ? 4 : 2; }  // on a multiprocessor

// Loads that a thread has in flight.
inline constexpr int kBatch = 4;

enum class Variant {
  kLongRows,       // the innermost axis is summed, and a row keeps a team busy
  kRows,           // shorter rows of whole vectors
  kRaggedRows,     // likewise, but rows begin anywhere in a vector
  kColumns,        // the innermost axis is kept, and is whole vectors
  kScalarColumns,  // everything else
};

// A "term" is one load of one thread: a vector, or an element in kScalarColumns.
struct Plan {
  Variant variant;
  device::Grid grid;
  int64_t parts;    // partial sums of each result
  int64_t outputs;  // sums that the kernel makes; a multiple of the result's size
  int64_t elements;
  int64_t terms, terms_per_split;
  SmallDivider splits;         // blocks that share a sum; long rows: that share a row
  SmallDivider team;           // rows: the threads of one sum; columns: the threads across outputs
  int64_t row_length;          // rows only
  Divider row_terms;           // rows only: vectors that a row can touch
  bool one_row;                // rows only: no outer axis is summed
  bool short_rows;             // rows only: and one round of loads covers a whole row
  int rows, rows_per_band;     // long rows only: of a sum, and of a block's part of it
  SmallDivider tiles;          // long rows only: blocks across outputs
  bool scatters;               // columns only: `places` is needed
  int64_t left_over;           // columns only: elements after the last whole term
  Layout kept;                 // output index -> offset
  Layout summed;               // index on the summed axes -> offset; rows leave the innermost out
  Layout places;               // columns only: output index -> place among a split's partial sums
  std::optional<Slabs> slabs;  // these take the variant's place, where an array is summed as it is
};

// `results` arrays of shape `to` are made at once. `from` must not be empty.
Plan make_plan(Shape from, Shape to, Type type, int element_bytes, int results,
               int64_t workspace_bytes, device::Gpu);

inline constexpr int64_t kMaxWorkspaceBytes = 8 << 20;

// The workspace to ask for when `elements` are summed into `outputs`. A plan fits itself to it.
int64_t workspace_bytes(int64_t elements, int64_t outputs, int results, bool f64);

void launch(device::Stream stream, const Plan& plan, Type type, const void* x, const SumPair& sums);

}  // namespace jax_ops::reduce
