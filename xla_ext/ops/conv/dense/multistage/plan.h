// The kernels that every GPU runs: all threads fill two large stages, and then multiply them. They
// read rows of x from shared memory at any offset, and columns at none: an fprop has a row for each
// window and the weights as columns, and a wgrad has a row for each channel and tap, and dy.
#pragma once

#include "ops/conv/dense/common/plan.h"

namespace jax_ops::dense::multistage {

// Where each column goes, and its bias.
inline constexpr int kColumnTableBytes = 128 * (16 + 4);

// Threads store a chunk in lines of 2^bits sums that are adjacent in y: of one row with channels
// last, and otherwise of a few phases. A thread's next sums lie `step` rows or columns on, which is
// `pitch` in the chunk and `stride` in y.
struct StorePlan {
  int bits, mask, step, pitch;
  int64_t row_stride, stride;
};

inline constexpr int kCounterBytes = 1024;

// An item is one tile of the result. Blocks take items in turn, and the pipeline runs across them.
struct FpropPlan : BlockPlan {
  bool unfolded;  // each tap is staged as a channel of its own, so few channels still fill a step
  bool overlaid;  // likewise, but those channels overlap in one line of x
  int advance;    // windows from one tile to the next
  int channels, taps;  // of a stage's reduction index
  int items, table_offset;
  int packed_bytes;  // the weights are first laid out stage by stage in the workspace, unless 0
  CopyPlan weights;  // otherwise
  bool columns_adjacent;  // in the weights, and so the lines of that copy are reduction indices
  bool vector_stores, plain_stores;
  int inner_bits;  // with channels first, a line has two to this many phases
  StorePlan stores;
  SmallDivider stages, blocks, batch, steps_of_tap, terms;
  // The short phases begin a tile of their own, which leaves out the first tap.
  ColumnKind kinds[2];
  // With too few items to fill the GPU, `splits` blocks share one, and take so many stages each. In
  // the workspace, the weights are then followed by a counter for each item, and the splits' sums.
  SmallDivider splits;
  int split_stages;
};

// A block sums one tile of the weights' gradient over every `splits`-th tile of windows.
struct WgradPlan : BlockPlan {
  CopyPlan dy;
  BoxPlan dy_boxes;
  int items, splits;
  int bias_bits;  // two to this many tiles of rows share out the sums of dy
  SmallDivider instances, channels, taps;
};

struct FoldingPlan : FpropPlan {
  bool folds;  // it is the plan of the `folded` fprop
};

struct SharingPlan : WgradPlan {
  int resident_blocks;  // of a multiprocessor
};

struct Rates;

struct FpropFamily {
  static constexpr std::string_view kName = "multistage";
  static constexpr Arch kArch = Arch::kSm90aToo;
  static constexpr bool kFuses = true;
  using Plan = multistage::FoldingPlan;
  using Rates = multistage::Rates;
  static void candidates(const Problem&, Emit<Plan>);
  static Traits traits(const Plan&);
  static Work work(const Problem&, const Plan&, const Rates&);
  static void launch(device::Stream, const Plan&, const Arguments&);
};

struct WgradFamily {
  static constexpr std::string_view kName = "multistage";
  static constexpr Arch kArch = Arch::kSm90aToo;
  using Plan = multistage::SharingPlan;
  using Rates = multistage::Rates;
  static void candidates(const Problem&, Emit<Plan>);
  static Traits traits(const Plan&);
  static Work work(const Problem&, const Plan&, const Rates&);
  static void launch(device::Stream, const Plan&, const Arguments&);
};

}  // namespace jax_ops::dense::multistage
