#include <numeric>

#include "ops/dense/problem.h"

namespace jax_ops::dense {
namespace {

int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }

}  // namespace

std::optional<Product> folded(const Product& p) {
  constexpr int64_t kMostTaps = 8, kLongestReach = 24;
  const bool plain = p.outs == 1 && p.stride == 1 && p.out_stride == 1 && p.channels > 1;
  if (!plain || p.taps < 2 || p.taps > kMostTaps || (p.taps - 1) * p.dilation > kLongestReach)
    return {};
  Product part = p;
  part.outs = p.taps, part.at.out = p.at.tap, part.fold = p.dilation, part.taps = 1;
  return part;
}

// Tap k of window t lands on t * stride + k * dilation - pad, so taps that are `period` apart land
// on the same phase of the stride. Without dilation, adjacent phases with as many taps share a
// product.
std::vector<Product> transposed(const Product& forward, const Signal& source,
                                const Signal& result) {
  const int64_t stride = forward.stride, dilation = forward.dilation, width = forward.taps;
  const int64_t common = std::gcd(stride, dilation), period = stride / common;
  Product part = forward;
  part.x = source, part.y = result;
  std::swap(part.channels, part.outs);
  std::swap(part.at.channel, part.at.out);
  part.stride = 1, part.dilation = dilation / common;
  part.at.phase = 1, part.at.tap = -period;

  std::vector<Product> parts;
  const int64_t reached = least(period, width);
  if (reached < stride) {  // some positions get the bias alone
    part.taps = 0, part.count = result.length;
    parts.push_back(part);
  }
  part.out_stride = stride;
  for (int64_t tap = 0; tap < reached; tap += part.phases) {
    part.phases = dilation > 1 ? 1 : (tap < width % period ? width % period : reached) - tap;
    part.taps = ceil_div(width - tap, period);
    const int64_t landing = tap * dilation - forward.pad;
    const int64_t first = -floor_div(landing + part.phases - 1, stride);
    part.count = floor_div(result.length - 1 - landing, stride) - first + 1;
    part.pad = (part.taps - 1) * part.dilation - first;
    part.out_offset = first * stride + landing;
    part.at.origin = tap + (part.taps - 1) * period;
    if (part.count > 0) parts.push_back(part);
  }
  return parts;
}

}  // namespace jax_ops::dense
