#include "ops/conv/dense/problem.h"

#include <numeric>

#include "ops/conv/dense/common/sizing.h"

namespace jax_ops::dense {
namespace {

int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }

// Tap k of window t lands on t * stride + k * dilation - pad, so taps that are this far apart land
// on the same phase of the stride.
int64_t period_of(const Fprop& forward) {
  return forward.stride / std::gcd(forward.stride, forward.dilation);
}

// The transpose, before it is given taps.
Fprop reversed(const Fprop& forward) {
  Fprop part = forward;
  std::swap(part.x, part.y);
  std::swap(part.channels, part.outs);
  std::swap(part.at.channel, part.at.out);
  part.stride = 1, part.dilation /= std::gcd(forward.stride, forward.dilation);
  part.at.phase = 1, part.at.tap = -period_of(forward);
  part.taps = 0, part.count = part.y.length;
  return part;
}

// Gives `part` the phases on which `tap` and those after it land.
Fprop with_phases(Fprop part, const Fprop& forward, int64_t tap, int64_t phases) {
  const int64_t period = period_of(forward), landing = tap * forward.dilation - forward.pad;
  const int64_t first = -floor_div(landing + phases - 1, forward.stride);
  part.phases = phases, part.out_stride = forward.stride;
  part.taps = ceil_div(forward.taps - tap, period);
  part.count = floor_div(part.y.length - 1 - landing, forward.stride) - first + 1;
  part.pad = (part.taps - 1) * part.dilation - first;
  part.out_offset = first * forward.stride + landing;
  part.at.origin = tap + (part.taps - 1) * period;
  return part;
}

}  // namespace

Fprop fprop_of(const Convolution& conv, int64_t groups) {
  const auto signal = [&](int64_t channels, int64_t length) {
    return Signal{nullptr,
                  0,
                  channels * length,
                  conv.channels_last && channels > 1 ? 1 : length,
                  conv.channels_last ? channels : 1,
                  length};
  };
  Fprop p{};
  p.x = signal(conv.channels, conv.length), p.y = signal(conv.out_channels, conv.out_length);
  p.instances = conv.instances, p.batch = conv.batch, p.groups = groups;
  p.channels = conv.channels / groups, p.outs = conv.out_channels / groups;
  p.taps = conv.width, p.count = conv.out_length;
  p.stride = conv.stride, p.dilation = conv.dilation, p.pad = conv.pad;
  p.type = conv.type, p.element_bytes = conv.element_bytes;
  p.at = {0, p.outs * p.channels * p.taps, p.channels * p.taps, 0, p.taps, 1};
  p.phases = p.out_stride = 1;
  return p;
}

std::optional<Fprop> folded(const Fprop& p) {
  constexpr int64_t kMostTaps = 8, kLongestReach = 24;
  const bool plain = p.outs == 1 && p.stride == 1 && p.out_stride == 1 && p.channels > 1;
  if (!plain || p.taps < 2 || p.taps > kMostTaps || (p.taps - 1) * p.dilation > kLongestReach)
    return {};
  Fprop part = p;
  part.outs = p.taps, part.at.out = p.at.tap, part.fold = p.dilation, part.taps = 1;
  return part;
}

// Without dilation, adjacent phases with as many taps share an fprop.
std::vector<Fprop> dgrad_phases(const Fprop& forward) {
  const Fprop bare = reversed(forward);
  const int64_t period = period_of(forward), reached = least(period, forward.taps),
                longer = forward.taps % period;
  std::vector<Fprop> parts;
  if (reached < forward.stride) parts.push_back(bare);  // some positions get the bias alone
  for (int64_t tap = 0, phases; tap < reached; tap += phases) {
    phases = forward.dilation > 1 ? 1 : (tap < longer ? longer : reached) - tap;
    const Fprop part = with_phases(bare, forward, tap, phases);
    if (part.count > 0) parts.push_back(part);
  }
  return parts;
}

std::optional<Fprop> dgrad_at_once(const Fprop& forward) {
  const int64_t stride = forward.stride, longer = forward.taps % stride;
  if (forward.dilation > 1 || forward.taps < stride || longer == 0) return {};
  Fprop whole = with_phases(reversed(forward), forward, 0, stride);
  whole.short_phases = stride - longer;
  return whole;
}

// Room for the weights, or for their transpose, with all the padding that tiles are likely to add.
// That is most for the fewest weights.
int64_t fprop_workspace_bytes(int64_t groups, int64_t outs, int64_t channels, int64_t taps,
                              int element_bytes) {
  constexpr double kMostSlack = 4 << 20;
  // Blocks may share a sum of this many bytes, and get so much room for their splits.
  constexpr int64_t kLongSumBytes = 1024, kSplitKBytes = 8 << 20;
  const double bytes =
      2.0 * groups * round_up(outs, 16) *
      (1.0 * round_up(channels, 16) * taps * element_bytes + device::kPanelLineBytes);
  const bool is_long = 1.0 * channels * taps * element_bytes >= kLongSumBytes;
  return least<double>(bytes + least(3 * bytes, kMostSlack) + is_long * kSplitKBytes, kMaxCount);
}

int64_t wgrad_workspace_bytes(int64_t windows, int64_t sums, bool f64) {
  constexpr int64_t kSmallestSplit = 32, kMaxPartialBytes = 32 << 20;  // in windows, and in all
  const Type type = f64 ? Type::kF64 : Type::kF32;
  // A program is lowered for any GPU. This gives each multiprocessor of the largest three blocks.
  constexpr int64_t kMostSplits = 528;
  const int64_t wanted = least(windows / kSmallestSplit, kMostSplits);
  const int64_t splits = least(wanted, reduce::parts_that_fit(kMaxPartialBytes, sums, type));
  return splits <= 1 ? 0 : reduce::partial_bytes(splits, sums, type);
}

}  // namespace jax_ops::dense
