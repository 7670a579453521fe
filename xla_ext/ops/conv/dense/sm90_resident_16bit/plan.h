// Hopper's kernel for a 16-bit layer with few channels in a group. Such a layer is bound by memory,
// so a block keeps its weights, reads each tile of x and dy once whatever its alignment, and makes
// from it y, or dx and the parameters' gradients.
#pragma once

#include "ops/conv/dense/common/plan.h"

namespace jax_ops::dense::sm90_resident_16bit {

// So many warps move tiles. Four warpgroups multiply, of which the last two make the wgrad if
// there is one.
inline constexpr int kProducerWarps = 12, kConsumers = 4, kWgradConsumers = 2;
inline constexpr int kBlockThreads = kProducerWarps * kWarp + kConsumers * kWarpgroupThreads;
inline constexpr int kMaxColumns = 64, kMaxTaps = 32, kMaxSteps = 64, kMaxStride = 8;
// A strip has one vector, an octet of channels, in each of its slots. A step takes two strips, or
// as many slots as they have channels.
inline constexpr int kOctet = 8, kStepChannels = 16;
inline constexpr int kMaxDepth = 3, kRecords = 32, kRecordBytes = 80;
inline constexpr uint16_t kNowhere = 0xffff;

// How many jobs' sums a warpgroup of the wgrad can hold. Jobs that share x keep their addresses in
// registers too, and more than four of them would spill.
JAX_OPS_INLINE constexpr int most_jobs(int columns, bool shares) {
  return 2 * kMaxColumns / (shares ? most(columns, 2 * kStepChannels) : columns);
}

// A tile's part of a signal is `count` runs of positions: one in a long row, several whole rows, or
// pieces of a row that lie a dilation apart. Laid end to end, they begin `period` places apart, and
// the first `skip` places of each are padding.
struct Runs {
  SmallDivider period;
  int count, length, skip;
  int first, scale;    // the tile of window t begins at position first + t * scale
  int step, row_step;  // from one run to the next
};

// The warps that have one role for one array.
struct Crew {
  int first;
  SmallDivider count;
};

// Those runs as lines of adjacent elements in memory, and their copy in shared memory. Each pitch
// equals its stride modulo a vector, so both are aligned alike. These count elements.
struct Spans {
  Signal signal;
  int64_t size;  // of the whole array
  Runs runs;
  int channels;  // of the block
  int run_stride, line_stride;
  int run_pitch, line_pitch, position_pitch, channel_pitch;
  int unit;  // a line has so many elements for each position of its run; if 0, it is one position
  SmallDivider lines;  // of a run
  int vectors;         // that a line can touch
  bool aligned;        // every line is whole vectors
  // Unless there are none, a run travels as `boxes`, which begin so many positions apart.
  int boxes, box_lines, box_positions, box_pitch;
  bool swizzled;
  Crew copiers;
  int offset, bytes;  // of the first copy, and from one to the next
};

JAX_OPS_INLINE int line_count(const Spans& spans) {
  return spans.runs.count * spans.lines.divisor();
}

// How transposers read spans: as aligned ones with channels first or last, or else element by
// element or word by word. The first two arrive as boxes, and the others a line at a time.
enum class Reading { kMatrices, kVectors, kElements, kWords };

// The same runs as the tensor cores read them. With a stride, each phase has slots of its own.
struct Input : Spans {
  int strips, strip_slots, strips_offset, strips_bytes;
  int lead;  // the places before the tile's first window
  int places, phase_slots;
  SmallDivider phases;
  Reading reading;
  // A warp turns a chunk of places in a pair of strips at once. A table says where each lies.
  int chunks, row_tile_chunks;
  int live_chunks;  // the others are zeros in every tile
  SmallDivider pairs;
  Crew transposers;
  int whole_pairs;  // a short one may follow
  int table_offset, keys_offset;
  int inverse_pitch;  // modulo 64, if the lanes take the places out of order
};

// A job is one phase of kTileRows windows, group by group. The weights are strips, with a slot
// for each column and one to spare, in the order of the groups and then of the steps.
struct FpropPlan {
  Spans result;
  Epilogue epilogue;
  void* preactivation;
  int results;  // 2 with `preactivation`
  int warpgroups, outs, steps_of_tap, jobs;
  SmallDivider row_tiles;
  int weights_offset, group_bytes, biases_offset;
  int places_offset;  // of a table: where in the result's spans a thread puts the sums of each job
  uint8_t phase_steps[kMaxStride + 1];  // where each phase's begin
  int step_slots[kMaxSteps];            // where each step's rows begin in a group's strips
  uint8_t tap_steps[kMaxTaps];          // where each tap's begin
  int columns, channels, phases, taps;
  bool has_matrices;
  Operand weight;
  int group_stride, out_stride, channel_stride;  // in the weights
  SmallDivider inner, outer;  // pairs of channels and columns, in their order there
};

// A job is eight units, each a strip of x at one tap, by the outs of one group. If a warpgroup's
// jobs `share` x, it reads x once for all of them, and each takes dy at windows of its own.
struct WgradPlan {
  int jobs;
  SmallDivider jobs_of_group;
  int first_slot;  // of the tile's own windows in dy
  bool shares;
  // A warp that has no unit in a group's last job sums dy there. Failing that, so many strips of dy
  // are summed apart.
  int summed_strips;
  reduce::SumPair sums;
  int columns, channels, outs, taps, units;
  SmallDivider octets;
  uint16_t slots[kMaxTaps];  // where each tap's windows begin in a strip of x
  int16_t shifts[kWgradConsumers * most_jobs(kStepChannels, true)];  // of each job's windows
  int lag, advance;  // the most that they reach before and past the tile's own
  // In the end the sums take the inputs' place, with a line for each out, and then dbias.
  int staged_offset, staged_pitch;
};

// A block has `groups` groups of one instance, and takes every `splits`-th of the `items`, which
// are tiles of `windows`. The fprop reads the first input. The wgrad reads dy from it, and x from
// the second.
//
// In each of these structs, what every tile needs comes first, so that it takes few cache lines.
struct Plan {
  int records_offset, mbarriers_offset;
  bool has_wgrad;
  int depth, batch, groups;
  SmallDivider group_tiles, instances;
  int windows;
  WgradPlan wgrad;
  Input inputs[2];
  FpropPlan fprop;
  device::Grid grid;
  Type type;
  int items, splits;
  SmallDivider window_tiles;
  // So many tiles lie side by side within a dilation, and then the next begin `leap` windows on.
  SmallDivider abreast;
  int leap, rows;
  int covered;  // pieces of a row can leave out the windows from here on
  Runs own;     // the tile's windows
  Pass pass;
  // The prologue is that of the last input. The sources arrive as boxes in the result's spans: the
  // residual where the sums will be, and the factors where a preactivation would.
  Activation prologue;
  Sources sources;
  Pullback pullback;  // the preactivation's spans follow those of dy

  bool is_fused() const { return prologue || sources || pullback; }
};

struct Rates;

struct Family {
  static constexpr std::string_view kName = "sm90_resident_16bit";
  static constexpr Arch kArch = Arch::kSm90aOnly;
  static constexpr bool kFuses = true;
  using Plan = sm90_resident_16bit::Plan;
  using Rates = sm90_resident_16bit::Rates;
  static void candidates(const Problem&, Emit<Plan>);
  static Traits traits(const Plan&);
  static Work work(const Problem&, const Plan&, const Rates&);
  static void launch(device::Stream, const Plan&, const Arguments&);
};

}  // namespace jax_ops::dense::sm90_resident_16bit
