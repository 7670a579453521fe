#include "ops/conv/depthwise/sm90_banded/plan.h"
#include "ops/conv/rates.h"

namespace jax_ops::depthwise::sm90_banded {
namespace {

// Positions are counted in 32 bits.
constexpr int64_t kMaxCount = 1 << 28;
constexpr int64_t kBusyBlocks = 32;  // of a multiprocessor

int terms_of(Type type) {
  return sm90_banded::terms_of(type == Type::kF32 ? 4 : 2, type == Type::kF16);
}

// The length of one phase.
int64_t phase(const Problem& conv, int64_t length) { return ceil_div(length, conv.dilation); }

// A block has a tile of a phase's `outputs`, and there are `count` blocks for each tile.
bool deal(const Problem& conv, LongPass& pass, int64_t outputs, int64_t count) {
  const int64_t tiles = ceil_div(outputs, kLongOutputs);
  if (count > INT32_MAX / tiles / conv.channels / conv.instances) return false;
  pass.deal(conv, conv.channels, tiles * count);
  pass.tiles = SmallDivider(tiles), pass.grid.threads = kWarp;
  pass.grid.shared_bytes =
      terms_of(conv.type) * kLongWindowBytes + pass.filter_terms * kLongBandBytes;
  return true;
}

}  // namespace

std::optional<LongPlan> plan_long(const Problem& conv) {
  if (conv.pass == Pass::kStep || conv.type == Type::kF64 || conv.stride != 1 ||
      conv.channels != conv.out_channels || conv.width < kLeastLongWidth)
    return {};
  if (!conv.is_regular() || conv.is_fused()) return {};
  for (int64_t count :
       {conv.batch, conv.length, conv.out_length, conv.reach(), std::abs(conv.pad) + 1}) {
    if (count < 1 || count > kMaxCount) return {};
  }
  LongPlan plan{};
  if (LongPass& pass = plan.signal; conv.pass != Pass::kWgrad) {
    const int64_t length = conv.makes_dx() ? conv.length : conv.out_length,
                  phases = least(conv.dilation, length);
    pass.is_dgrad = conv.makes_dx(), pass.filter_terms = terms_of(conv.weight_type);
    pass.pad = pass.is_dgrad ? conv.reach() - conv.pad : conv.pad;
    pass.phases = SmallDivider(phases);
    if (!deal(conv, pass, phase(conv, length), conv.batch * phases)) return {};
  }
  if (LongPass& pass = plan.wgrad; conv.makes_sums()) {
    const int64_t phases = least(conv.dilation, conv.out_length),
                  pieces = ceil_div(phase(conv, conv.out_length), kLongPiece);
    if (conv.batch > kMaxCount / phases / pieces) return {};
    pass.filter_terms = terms_of(conv.type), pass.pad = conv.pad;
    pass.phases = SmallDivider(phases), pass.pieces = SmallDivider(pieces);
    pass.items = conv.batch * phases * pieces;
    const int64_t columns = conv.instances * conv.channels * ceil_div(conv.width, kLongOutputs);
    pass.splits = least(ceil_div(kBusyBlocks * conv.gpu.multiprocessors, columns),
                        least<int64_t>(pass.items, conv.max_parts));
    if (!deal(conv, pass, conv.width, pass.splits)) return {};
  }
  return plan;
}

Work work_of(const Problem& conv, const LongPlan& plan, const Rates& rates) {
  const auto& k = rates.any_width;
  Work work{};
  // A block makes a tile of the `outputs` from so many `lines` of a source and a filter.
  const auto add = [&](const LongPass& pass, double lines, int64_t outputs, int64_t source,
                       int64_t filter) {
    if (!pass.grid.blocks) return;
    const int terms = terms_of(conv.type);
    const double element = k.element + k.term * terms + k.filter_term * pass.filter_terms +
                           k.scattered * (conv.channels_last || conv.dilation > 1);
    const int64_t tiles = pass.tiles.divisor(), samples = least<int64_t>(tiles, 8),
                  begin = pass.pad / conv.dilation;
    double mean = 0, longest = 0;
    for (int64_t i = 0; i < samples; ++i) {
      const int64_t first = (2 * i + 1) * tiles / (2 * samples) * kLongOutputs,
                    taps = least(filter, begin + source - first) -
                           most<int64_t>(begin + 1 - least(first + kLongOutputs, outputs), 0);
      const double pieces = ceil_div(most<int64_t>(taps, 0), kLongPiece),
                   groups =
                       ceil_div(most<int64_t>(taps, 0) + int64_t(pieces) * kBandChunk, kLongRun);
      const double block =
          k.block + lines * ((pieces * kLongOutputs + 2 * groups * kLongRun) * element +
                             groups * k.group * terms * pass.filter_terms);
      mean += block / samples, longest = most(longest, block);
    }
    const double busy = mean * pass.grid.blocks / conv.gpu.multiprocessors;
    work.serial += k.launch + std::hypot(k.latency * longest, busy);
  };
  const int64_t x = phase(conv, conv.length), y = phase(conv, conv.out_length);
  plan.signal.is_dgrad ? add(plan.signal, 1, x, y, conv.width)
                       : add(plan.signal, 1, y, x, conv.width);
  add(plan.wgrad, 1.0 * conv.batch * plan.wgrad.phases.divisor() / most(plan.wgrad.splits, 1),
      conv.width, x, y);
  return work;
}

}  // namespace jax_ops::depthwise::sm90_banded
