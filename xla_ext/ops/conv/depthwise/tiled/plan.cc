#include <algorithm>

#include "ops/conv/depthwise/common/work.h"
#include "ops/conv/depthwise/tiled/plan.h"

namespace jax_ops::depthwise::tiled {
namespace {

// The first of each pair is for y or dx alone, and the second for a pass that sums.
constexpr int64_t kPlainThreads = 128, kSummingThreads = kBlockThreads;
// A tile is the largest that fits these, up to a few runs for each thread.
constexpr int64_t kPlainBytes = 36864, kSummingBytes = 73728;
constexpr int64_t kMostRuns = 4, kMostRunsOfDxAlone = 2;
// With channels last, the width of a tile.
constexpr int64_t kLineBytes = 64;
// Tiles shrink until each multiprocessor has this many blocks.
constexpr int64_t kBusyBlocks = 4;
// Each block is a part of the sums, so past this many they take several tiles.
constexpr int64_t kSummingBlocks = 12, kFusedBlocks = kSummingBlocks / 2;
// A block makes up to this many outputs of a channel, to repay the reading of its weights.
constexpr int64_t kBlockOutputs = 768;

// Lines shorter than a vector are copied by single elements, which takes this many taps to repay.
constexpr int64_t kShortLineWidth = 16;

// Positions and channels are counted in 32 bits.
constexpr int64_t kMaxCount = 1 << 28;

// The size of the equal pieces, none over `limit`, that make up `total`.
int64_t even_piece(int64_t total, int64_t limit) {
  return ceil_div(total, ceil_div(total, most<int64_t>(limit, 1)));
}

// Reading a position of x and one of dy costs about as much as seven products.
int choose_summed_taps(int64_t taps) {
  return std::ranges::min({kManyTaps, kSomeTaps, kFewTaps}, {},
                          [&](int each) { return ceil_div(taps, each) * (each + 7); });
}

class Planner {
 public:
  Planner(const Problem& conv, int64_t budget)
      : conv_(conv),
        multiplier_(conv.out_channels / conv.channels),
        run_(tiled_run(conv.element_bytes)),
        threads_(conv.makes_sums() ? kSummingThreads : kPlainThreads),
        budget_(budget) {
    plan_.phase_taps = ceil_div(conv.width, conv.stride);
    plan_.full_phases = conv.width - (plan_.phase_taps - 1) * conv.stride;
    plan_.weight_pitch = (plan_.phase_taps * conv.stride + 1) | 1;
    plan_.summed_taps = choose_summed_taps(plan_.phase_taps);
    tap_groups_ = ceil_div(plan_.phase_taps, plan_.summed_taps) * conv.stride;
    plan_.end = conv.out_length;
    if (conv.makes_dx()) {
      plan_.origin = -ceil_div(most<int64_t>(-conv.pad, 0), conv.stride);
      plan_.end = most(conv.out_length, ceil_div(conv.pad + conv.length, conv.stride));
    }
    plan_.fused =
        conv.makes_dx() && conv.makes_sums() && plan_.phase_taps <= fused_taps(multiplier_);
    // Its sums go by the inputs, of which the last window has some further on.
    if (plan_.fused) plan_.end = most<int64_t>(plan_.end, conv.out_length + plan_.phase_taps - 1);
  }

  std::optional<Plan> plan() {
    const int64_t widest = widest_tile();
    if (widest == 0 || is_mostly_gap(conv_, plan_.end - plan_.origin)) return {};
    const int64_t each = conv_.makes_dx() && !conv_.makes_sums() ? kMostRunsOfDxAlone : kMostRuns;
    for (int64_t runs = each * threads_; runs >= kWarp;
         runs -= runs > threads_ ? threads_ : kWarp) {
      shape_tile(runs, widest);
      if (used_ > budget_) continue;
      if (runs <= threads_ ||
          columns() * conv_.batch * tiles_per_row() >= kBusyBlocks * conv_.gpu.multiprocessors)
        return finish();
    }
    return {};
  }

 private:
  int64_t columns() const { return conv_.instances * ceil_div(conv_.channels, plan_.channels); }
  int64_t tiles_per_row() const { return ceil_div(plan_.end - plan_.origin, plan_.outputs); }

  // The most channels that leave a thread for each sum, and room beside their weights and halos.
  int64_t widest_tile() const {
    const int64_t halos = conv_.makes_dx() && conv_.makes_sums() ? 2 : 1;
    const int64_t fixed = multiplier_ * plan_.weight_pitch * int{sizeof(float)} +
                          halos * conv_.width * conv_.element_bytes;
    int64_t widest = budget_ * 3 / 4 / fixed;
    if (conv_.makes_sums()) widest = least(widest, threads_ / (multiplier_ * tap_groups_));
    if (!conv_.channels_last || widest == 0) return widest;
    return least(ceil_pow2(widest + 1) / 2, kLineBytes / conv_.element_bytes);
  }

  // Sizes the tile for about `runs` runs, and lays it out in shared memory.
  void shape_tile(int64_t runs, int64_t widest) {
    const int64_t cells =
        most<int64_t>(runs / (conv_.is_backward() ? conv_.stride : multiplier_), 1);
    const int64_t in_row = ceil_div(plan_.end - plan_.origin, run_);
    if (conv_.channels_last) {
      plan_.channels = std::min({conv_.channels, widest, ceil_pow2(cells + 1) / 2});
      plan_.outputs = even_piece(in_row, cells / plan_.channels) * run_;
    } else {
      plan_.outputs = even_piece(in_row, cells) * run_;
      plan_.channels = even_piece(conv_.channels, least(widest, cells * run_ / plan_.outputs));
    }

    const int64_t outs = plan_.channels * multiplier_, inputs = plan_.outputs * conv_.stride;
    const int pieces = plan_.outputs / run_;
    plan_.runs =
        conv_.is_backward() ? deal(plan_.channels, conv_.stride, pieces) : deal(outs, 1, pieces);
    plan_.grid.threads =
        conv_.makes_sums() ? threads_ : least(threads_, round_up(plan_.runs.count, kWarp));

    used_ = round_up(outs * plan_.weight_pitch * sizeof(float), kVectorBytes);
    const auto of_inputs = [&](int64_t positions) {
      return add_window(plan_.channels, positions, conv_.channels, conv_.length);
    };
    const int64_t halo = conv_.makes_dx() ? plan_.phase_taps - 1 : 0;
    plan_.y = add_window(outs, plan_.outputs + halo, conv_.out_channels, conv_.out_length);
    // A thread sums all of its taps, even those past the last.
    const int64_t taps = conv_.is_backward() ? tap_groups_ * plan_.summed_taps : conv_.width;
    if (!conv_.is_backward() || conv_.makes_sums())
      plan_.x = of_inputs(inputs - conv_.stride + taps);
    if (conv_.makes_dx()) plan_.dx = of_inputs(inputs);
  }

  TiledWindow add_window(int channels, int positions, int64_t all_channels, int64_t length) {
    const bool last = conv_.channels_last;
    const int vector = kVectorBytes / conv_.element_bytes;
    const int excess = (last ? all_channels : length) % vector;
    const bool ragged = !last || excess != 0 || channels % vector != 0;
    const int vectors = ceil_div((last ? channels : positions) + (ragged ? vector - 1 : 0), vector);
    // An odd number of vectors spreads short rows over the banks.
    const int pitch = (last ? vectors : vectors | 1) * vector + excess;
    const int start = used_ / conv_.element_bytes;
    used_ += ceil_div(int64_t{last ? positions : channels} * pitch, vector) * kVectorBytes;

    const int threads = plan_.grid.threads, alike = excess ? vector : 1;
    const int across = last ? vectors : clamped(threads / channels, 2, vectors);
    const int lines = last ? most(threads / across / alike, 1) * alike : channels;
    const int step = last ? lines : across * vector;
    return {channels, positions, start, pitch, ragged, lines * across, step, SmallDivider(across)};
  }

  TiledTasks deal(int channels, int phases, int pieces) const {
    return {channels * phases * pieces, SmallDivider(conv_.channels_last ? channels : pieces),
            SmallDivider(phases)};
  }

  std::optional<Plan> finish() {
    if (conv_.batch > kMaxCount / tiles_per_row()) return {};
    plan_.tiles = conv_.batch * tiles_per_row();
    const int64_t all = conv_.gpu.multiprocessors, blocks = plan_.fused ? kFusedBlocks * all
                                                            : conv_.makes_sums()
                                                                ? kSummingBlocks * all
                                                                : INT32_MAX;
    // Beside its products, an output costs about as much as 16 more.
    const int64_t repaying =
        ceil_div(kBlockOutputs * conv_.width / (conv_.width + 16) + 1, plan_.outputs);
    int64_t parts = clamped(plan_.tiles / repaying, ceil_div(kBusyBlocks * all, columns()),
                            ceil_div(blocks, columns()));
    if (conv_.makes_sums()) parts = least(parts, conv_.max_parts);
    plan_.deal(conv_, ceil_div(conv_.channels, plan_.channels),
               ceil_div(plan_.tiles, ceil_div(plan_.tiles, parts)));
    if (columns() > INT32_MAX / plan_.parts) return {};

    if (conv_.makes_sums()) {
      const int owners = plan_.channels * (plan_.fused ? 1 : multiplier_);
      // Like a run, a slice spans an odd number of words.
      const int word = sizeof(float) / conv_.element_bytes;
      plan_.slices = threads_ / (owners * tap_groups_);
      plan_.slice_length = (ceil_div(plan_.outputs, plan_.slices * word) | 1) * word;
      plan_.sums = deal(owners, tap_groups_, plan_.slices);
      used_ = most<int64_t>(used_, threads_ * kTiledTotals * sizeof(float));
    }
    plan_.tiles_per_row = SmallDivider(tiles_per_row());
    plan_.multiplier = SmallDivider(multiplier_);
    plan_.stride = SmallDivider(conv_.stride);
    plan_.width = SmallDivider(conv_.width);
    plan_.grid.shared_bytes = used_;
    return plan_;
  }

  const Problem& conv_;
  const int64_t multiplier_, run_, threads_, budget_;
  int64_t tap_groups_;  // threads that share a channel's taps
  int64_t used_ = 0;    // bytes of shared memory
  Plan plan_{};
};

std::optional<Plan> plan_of(const Problem& conv) {
  if (conv.pass == Pass::kStep || conv.type == Type::kF64 || conv.dilation != 1 ||
      conv.stride > kMaxTiledStride)
    return {};
  if (!conv.is_regular()) return {};
  for (int64_t count : {conv.batch, conv.out_channels, conv.length, conv.out_length * conv.stride,
                        conv.width, std::abs(conv.pad) + 1}) {
    if (count < 1 || count > kMaxCount) return {};
  }
  const int64_t line = conv.channels_last ? conv.channels : conv.length;
  if (line * conv.element_bytes < kVectorBytes && conv.width < kShortLineWidth) return {};
  const int64_t usual = conv.makes_sums() ? kSummingBytes : kPlainBytes;
  const auto plan = Planner(conv, usual).plan();
  return plan ? plan : Planner(conv, device::kLeastSharedBytes).plan();
}

}  // namespace

void Family::candidates(const Problem& conv, Emit<Plan> emit) {
  if (const auto plan = plan_of(conv)) emit(*plan);
}

Traits Family::traits(const Plan&) { return {}; }

Work Family::work(const Problem& conv, const Plan& plan, const Rates& k) {
  const double slots = 1.0 * ceil_div(plan.tiles, plan.parts) * round_up(plan.runs.count, kWarp) *
                       tiled_run(conv.element_bytes);
  const double taps = conv.is_backward() ? plan.phase_taps * plan.multiplier.divisor() : conv.width;
  return work_of(conv, conv.channels_last ? k.last : k.first, plan, slots, taps,
                 conv.is_backward() ? conv.makes_sums() * (2 - plan.fused) : conv.stride);
}

}  // namespace jax_ops::depthwise::tiled
