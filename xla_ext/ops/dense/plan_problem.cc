#include <numeric>

#include "ops/dense/problem.h"

namespace jax_ops::dense {
namespace {

int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }

// Tap k of window t lands on t * stride + k * dilation - pad, so taps that are this far apart land
// on the same phase of the stride.
int64_t period_of(const Product& forward) {
  return forward.stride / std::gcd(forward.stride, forward.dilation);
}

// The transpose, before it is given taps.
Product reversed(const Product& forward, const Signal& source, const Signal& result) {
  Product part = forward;
  part.x = source, part.y = result;
  std::swap(part.channels, part.outs);
  std::swap(part.at.channel, part.at.out);
  part.stride = 1, part.dilation /= std::gcd(forward.stride, forward.dilation);
  part.at.phase = 1, part.at.tap = -period_of(forward);
  part.taps = 0, part.count = result.length;
  return part;
}

// Gives `part` the phases on which `tap` and those after it land.
Product with_phases(Product part, const Product& forward, int64_t tap, int64_t phases) {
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

Product product_of(const Convolution& conv, int64_t sets) {
  const auto signal = [&](int64_t channels, int64_t length) {
    return Signal{nullptr,
                  0,
                  channels * length,
                  conv.channels_last && channels > 1 ? 1 : length,
                  conv.channels_last ? channels : 1,
                  length};
  };
  Product p{};
  p.x = signal(conv.channels, conv.length), p.y = signal(conv.out_channels, conv.out_length);
  p.groups = conv.groups, p.batch = conv.batch, p.sets = sets;
  p.channels = conv.channels / sets, p.outs = conv.out_channels / sets;
  p.taps = conv.width, p.count = conv.out_length;
  p.stride = conv.stride, p.dilation = conv.dilation, p.pad = conv.pad;
  p.type = conv.type, p.element_bytes = conv.element_bytes;
  p.at = {0, p.outs * p.channels * p.taps, p.channels * p.taps, 0, p.taps, 1};
  p.phases = p.out_stride = 1;
  p.activation = conv.activation;
  return p;
}

std::optional<Product> folded(const Product& p) {
  constexpr int64_t kMostTaps = 8, kLongestReach = 24;
  const bool plain = p.outs == 1 && p.stride == 1 && p.out_stride == 1 && p.channels > 1;
  if (!plain || p.taps < 2 || p.taps > kMostTaps || (p.taps - 1) * p.dilation > kLongestReach)
    return {};
  Product part = p;
  part.outs = p.taps, part.at.out = p.at.tap, part.fold = p.dilation, part.taps = 1;
  return part;
}

// Without dilation, adjacent phases with as many taps share a product.
std::vector<Product> transposed(const Product& forward, const Signal& source,
                                const Signal& result) {
  const Product bare = reversed(forward, source, result);
  const int64_t period = period_of(forward), reached = least(period, forward.taps),
                longer = forward.taps % period;
  std::vector<Product> parts;
  if (reached < forward.stride) parts.push_back(bare);  // some positions get the bias alone
  for (int64_t tap = 0, phases; tap < reached; tap += phases) {
    phases = forward.dilation > 1 ? 1 : (tap < longer ? longer : reached) - tap;
    const Product part = with_phases(bare, forward, tap, phases);
    if (part.count > 0) parts.push_back(part);
  }
  return parts;
}

std::optional<Product> transposed_at_once(const Product& forward, const Signal& source,
                                          const Signal& result) {
  const int64_t stride = forward.stride, longer = forward.taps % stride;
  if (forward.dilation > 1 || forward.taps < stride || longer == 0) return {};
  Product whole = with_phases(reversed(forward, source, result), forward, 0, stride);
  whole.short_phases = stride - longer;
  return whole;
}

}  // namespace jax_ops::dense
