#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "ops/conv/dense/sm90_resident_16bit/sizing.h"

namespace jax_ops::dense::sm90_resident_16bit {
namespace {

// With fewer, most of a step or of the columns would be empty.
constexpr int64_t kFewestChannels = 5;
// Unless a tile's runs lie a dilation apart, its windows reach no farther than this.
constexpr int64_t kLongestReach = 1024;
// Keeps a place's key, a multiple of the dilation, well within 32 bits.
constexpr int64_t kLongestDilation = 1 << 17;
constexpr int kMostChannels = 256;
// The result's lines have the best of so many pitches. With a wgrad they have the shortest,
// since a longer tile is the better use of shared memory.
constexpr int kResultPitches = 4;
// A line takes so many more instructions to store than to fetch.
constexpr double kStoringShare = 1.3;

using enum Pass;

// The convolution from x to y, and what is wanted of it.
struct Layer : Fprop {
  Pass pass;
  Activation activation;  // of the last input
  Pullback pullback;
  bool shares = false;  // as in WgradPlan

  int64_t summed() const { return pass == kFprop ? channels : outs; }
  int64_t made() const { return pass == kFprop ? outs : channels; }

  int octets() const { return ceil_div(channels, kOctet); }
  int jobs() const { return ceil_div(octets() * taps, 8); }

  // Each job must have as many taps as the last, at the same distances.
  bool can_share() const {
    return pass == kBackward && stride == 1 && 8 % octets() == 0 && jobs() > kWgradConsumers;
  }

  // How far a job's windows lie past the tile's own, so that its taps meet x where those of its
  // warpgroup's first job do. The windows that this leaves out before a row meet only padding.
  int64_t shift(int job) const {
    if (!shares) return 0;
    const int64_t abreast = 8 / octets(), warpgroup = job % kWgradConsumers;
    return most<int64_t>(pad - ((warpgroup + 1) * abreast - 1) * dilation, 0) -
           (job - warpgroup) * abreast * dilation;
  }

  int64_t lag() const { return -least<int64_t>(least(shift(jobs() - 1), shift(jobs() - 2)), 0); }

  // The windows of a row that the tiles must cover. Jobs of one tap never lag behind x.
  int64_t covered() const {
    const int64_t of_x = ceil_div(x.length, stride), of_dy = count + (octets() < 8 ? lag() : 0);
    return pass == kFprop ? count : pass == kDgrad ? of_x : most(of_dy, of_x);
  }

  // The windows before and after a tile's own that reach its part of x.
  int64_t lead(int64_t reach, int64_t low) const {
    return most(most<int64_t>(reach - low, 0) / stride, lag());
  }
  int64_t trail(int64_t low) const { return ceil_div(low, stride); }
};

bool suits(const Layer& l) {
  const int64_t reach = (l.taps - 1) * l.dilation, widest = l.groups * most(l.channels, l.outs);
  if (l.element_bytes != 2 || !suits_tensor_cores(l) || !suits_boxes(l)) return false;
  if (least(l.channels, l.outs) < kFewestChannels || l.made() > kMaxColumns) return false;
  if (l.pass == kBackward && l.outs > kMaxColumns) return false;
  if (l.taps > kMaxTaps || l.taps * ceil_div(l.summed(), kStepChannels) > kMaxSteps) return false;
  if (l.stride > (l.dilation > 1 ? 1 : kMaxStride) || l.pad < 0 || l.pad > reach) return false;
  if (l.dilation > kLongestDilation || l.y.length == 0) return false;
  // A tile's elements are counted in 32 bits from its first, and may lie well past a short row.
  const double longest = most(l.x.length, l.y.length) + 4.0 * (kLongestReach + 16 * reach);
  return l.summed() <= kMostChannels && widest * longest <= kMaxCount;
}

std::vector<Cut> cuts_of(const Layer& l, int windows) {
  const int64_t reach = (l.taps - 1) * l.dilation, covered = l.covered();
  const int dilation = l.taps > 1 ? l.dilation : 1, pad = l.pad;
  std::vector<Cut> cuts;
  if (reach <= kLongestReach) {
    cuts.push_back({Cut::kPiece, windows, 0, 1, 0, dilation, pad});
    // Adjacent rows share their padding.
    const int64_t positions = most(l.x.length + pad, (l.count - 1) * l.stride + reach + 1 - pad);
    int64_t period = most(ceil_div(positions, l.stride), covered);
    if (l.pass != kFprop) {
      period = most(period, most(l.count + l.lead(reach, pad),
                                 ceil_div(l.x.length, l.stride) + l.trail(pad)));
    }
    if (covered + period <= windows && l.x.length <= period * l.stride) {
      const int rows = least((windows - covered) / period + 1, l.batch);
      cuts.push_back({Cut::kRows, windows, int(period), rows, 0, dilation, pad});
    }
  }
  if (l.shares) return cuts;
  // With channels last, the shortest runs are long enough. With channels first, aligned runs of 32
  // fall in few banks.
  const bool last = l.x.channels_last(), boxed = l.x.length % kOctet == 0;
  for (int period = kOctet; period <= (last ? kOctet : kTileRows) && period < dilation;
       period *= 2) {
    if (dilation % period == 0 && pad % dilation == 0 && !(boxed && period == 32)) {
      cuts.push_back({Cut::kComb, windows, period, windows / period, dilation, period,
                      pad / dilation * period});
    }
  }
  return cuts;
}

void plan_inputs(Plan& plan, const Layer& l, const Cut& cut) {
  const int reach = (l.taps - 1) * cut.dilation, lead = l.lead(reach, cut.pad);
  if (l.pass != kDgrad) {
    plan.inputs[l.pass == kBackward] =
        input_of(l.x, cut, l.stride, cut.pad, (cut.windows - 1) * l.stride + reach + 1,
                 plan.groups * l.channels, l.groups * l.channels);
  }
  if (l.pass != kFprop) {
    plan.inputs[0] = input_of(l.y, cut, 1, lead, lead + cut.windows + l.trail(cut.pad),
                              plan.groups * l.outs, l.groups * l.outs);
  }
}

// Tap k of window t meets position t * stride + k * dilation - pad.
void plan_steps(FpropPlan& p, const Input& input, const Layer& l, const Cut& cut) {
  int step = 0;
  for (int phase = 0; phase < p.phases; ++phase) {
    for (int tap = 0; tap < l.taps; ++tap) {
      const int offset = tap * cut.dilation - cut.pad;
      if (l.pass != kFprop && (phase - offset) % l.stride) continue;
      const int slot = slot_of(input, l.pass == kFprop ? offset : (phase - offset) / l.stride);
      p.tap_steps[tap] = step;
      for (int i = 0; i < p.steps_of_tap; ++i)
        p.step_slots[step++] = slot + 2 * i * input.strip_slots;
    }
    p.phase_steps[phase + 1] = step;
  }
}

void plan_result(FpropPlan& p, const Layer& l, const Cut& cut, int groups) {
  const Signal& signal = l.pass == kFprop ? l.y : l.x;
  const int places = cut.windows * p.phases;
  Spans& spans = p.result;
  spans = spans_of(signal, cut.runs_of(signal.length, p.phases, 0, places), groups * p.outs,
                   l.groups * p.outs, l.pass == kBackward ? 1 : kResultPitches);
  p.results = 1 + (l.preactivation != nullptr);
  if (!has_boxes(signal, cut, spans.channels)) return;
  const bool last = signal.channels_last();
  p.has_matrices = last || p.phases == 1;
  // A matrix puts outs and rows that do not exist in their places too.
  const int channels = groups * p.columns, period = spans.runs.period.divisor();
  if (last) {
    box_positions(spans, channels, period);
    const int end = places / period * spans.run_pitch + places % period * spans.line_pitch;
    spans.bytes = most<int>(spans.bytes, round_up(2 * end, kBoxAlignment));
  } else {
    box_channels(spans, channels, least(spans.runs.length, kTileRows));
    spans.swizzled = spans.line_pitch == kTileRows;
  }
}

void plan_fprop(Plan& plan, const Layer& l, const Cut& cut) {
  FpropPlan& p = plan.fprop;
  const bool forward = l.pass == kFprop;
  p.warpgroups = kConsumers - plan.has_wgrad * kWgradConsumers;
  p.channels = l.summed(), p.outs = l.made(), p.columns = round_up(p.outs, kStepChannels);
  p.phases = forward ? 1 : l.stride, p.taps = l.taps,
  p.steps_of_tap = ceil_div(p.channels, kStepChannels);
  p.group_stride = l.at.group, p.out_stride = forward ? l.at.out : l.at.channel;
  p.channel_stride = forward ? l.at.channel : l.at.out;
  const int pairs = p.steps_of_tap * kOctet;
  p.inner = SmallDivider(forward ? pairs : p.columns),
  p.outer = SmallDivider(forward ? p.columns : pairs);
  p.row_tiles = SmallDivider(cut.windows / kTileRows), p.jobs = p.phases * p.row_tiles.divisor();
  p.group_bytes = p.taps * p.steps_of_tap * (p.columns + 1) * kStepBytes;
  plan_steps(p, plan.inputs[0], l, cut);
  plan_result(p, l, cut, plan.groups);
}

bool plan_wgrad(Plan& plan, const Layer& l, const Cut& cut) {
  WgradPlan& c = plan.wgrad;
  c.channels = l.channels, c.outs = l.outs, c.taps = l.taps, c.units = l.octets() * l.taps;
  c.columns = round_up(c.outs, kStepChannels), c.jobs = plan.groups * l.jobs();
  c.jobs_of_group = SmallDivider(l.jobs()), c.octets = SmallDivider(l.octets());
  c.summed_strips = (-c.units & 7) >= 2 ? 0 : plan.inputs[0].strips;
  c.first_slot = slot_of(plan.inputs[0], 0);
  for (int tap = 0; tap < l.taps; ++tap)
    c.slots[tap] = slot_of(plan.inputs[1], tap * cut.dilation - cut.pad);
  c.shares = l.shares, c.lag = l.lag(), c.advance = l.shift(0);
  for (int job = 0; job < least<int>(l.jobs(), std::size(c.shifts)); ++job)
    c.shifts[job] = l.shift(job);
  // Each warp sums sixteen outs of dy.
  return c.jobs <= kWgradConsumers * most_jobs(c.columns, l.shares) &&
         plan.groups * c.columns <= kWgradConsumers * kTileRows;
}

// Gives each crew a warp, and then the others one by one to whichever crew is the busiest.
void plan_crews(Plan& plan) {
  struct Duty {
    Crew& crew;
    double work;
    int warps = 1;
  };
  std::vector<Duty> duties;
  for (Input& input : std::span(plan.inputs, 1 + plan.has_wgrad)) {
    duties.push_back({input.copiers, copying_work(input)});
    const bool activates =
        &input == plan.inputs + plan.has_wgrad ? bool(plan.prologue) : bool(plan.pullback);
    duties.push_back({input.transposers, transposing_work(input, activates)});
  }
  duties.push_back({plan.fprop.result.copiers, kStoringShare * copying_work(plan.fprop.result)});
  for (int given = duties.size(); given < kProducerWarps; ++given)
    ++std::ranges::max_element(duties, {}, [](const Duty& d) { return d.work / d.warps; })->warps;
  int next = 0;
  for (const Duty& duty : duties)
    duty.crew = {std::exchange(next, next + duty.warps), SmallDivider(duty.warps)};
}

void plan_memory(Plan& plan) {
  int64_t bytes = 0;
  const auto take = [&](int64_t more) {
    return std::exchange(bytes, round_up(bytes + more, kBoxAlignment));
  };
  FpropPlan& p = plan.fprop;
  WgradPlan& c = plan.wgrad;
  // These come first, for a swizzle's alignment.
  p.result.offset = take(2 * (p.results + !!plan.sources.factors) * p.result.bytes);
  p.weights_offset = take(plan.groups * p.group_bytes);
  p.biases_offset = take(plan.groups * p.columns * sizeof(float));
  p.places_offset = take(p.jobs * kWarpgroupThreads * sizeof(uint32_t));
  c.staged_offset = bytes, c.staged_pitch = odd_pitch(c.channels * c.taps, 4);
  for (Input& input : plan.inputs) {
    const int table_bytes = input.chunks * kWarp * sizeof(int);
    input.table_offset = take(table_bytes);
    input.keys_offset = take((input.reading != Reading::kMatrices) * table_bytes);
    input.offset = take((1 + (plan.pullback && &input == plan.inputs)) * plan.depth * input.bytes);
    input.strips_offset = take(2 * input.strips_bytes);
  }
  take(most<int64_t>(
      c.staged_offset + plan.groups * c.outs * (c.staged_pitch + 1) * int{sizeof(float)} - bytes,
      0));
  plan.records_offset = take(kRecords * kRecordBytes), plan.mbarriers_offset = take(kMbarrierBytes);
  plan.grid.shared_bytes = bytes;
}

bool fits_boxes(const Spans& spans) {
  return !spans.boxes || (2 * spans.line_pitch <= device::Boxes::kMaxLineBytes &&
                          spans.box_lines <= device::Boxes::kMaxLines);
}

bool is_all_boxes(const Plan& plan) {
  return plan.fprop.has_matrices && plan.inputs[0].boxes && plan.inputs[plan.has_wgrad].boxes;
}

bool plan_grid(Plan& plan, const Layer& l, const Cut& cut, int64_t max_splits, Gpu gpu) {
  const int abreast = cut.kind == Cut::kComb ? cut.step / cut.period : 1;
  plan.rows = cut.kind == Cut::kRows ? cut.runs : 1, plan.leap = cut.windows * abreast;
  const int64_t tiles = ceil_div(l.covered(), plan.leap) * abreast,
                group_tiles = l.groups / plan.groups;
  const int64_t items = ceil_div(l.batch, plan.rows) * tiles, others = l.instances * group_tiles;
  if (items > kMaxCount || others > kMaxCount) return false;
  plan.items = items, plan.batch = l.batch;
  plan.covered = cut.kind == Cut::kPiece ? l.covered() : INT32_MAX;
  plan.splits = clamped(gpu.multiprocessors / others, 1, least(items, max_splits));
  plan.abreast = SmallDivider(abreast), plan.window_tiles = SmallDivider(tiles);
  plan.group_tiles = SmallDivider(group_tiles), plan.instances = SmallDivider(l.instances);
  plan.grid = {others * plan.splits, kBlockThreads};
  return true;
}

void list_plans(const Layer& l, int64_t max_splits, Gpu gpu, Emit<Plan> emit) {
  const bool packs = !l.shares && l.channels % kStepChannels == 0 && l.outs % kStepChannels == 0;
  for (int groups = 1; groups <= (packs ? 8 : 1); ++groups) {
    if (l.groups % groups) continue;
    for (const int windows : {64, 128, 192, 256, 384, 512}) {
      for (const Cut& cut : cuts_of(l, windows)) {
        Plan plan{};
        plan.pass = l.pass, plan.type = l.type, plan.windows = windows, plan.groups = groups;
        plan.has_wgrad = l.pass == kBackward, plan.own = cut.runs_of(l.count, 1, 0, windows);
        plan.prologue = l.activation, plan.sources = l.sources, plan.pullback = l.pullback;
        plan_inputs(plan, l, cut);
        if (!std::ranges::all_of(plan.inputs, fits_boxes)) continue;
        if (plan.has_wgrad && !plan_wgrad(plan, l, cut)) continue;
        if (!plan_grid(plan, l, cut, max_splits, gpu)) continue;
        plan_fprop(plan, l, cut);
        if (!fits_boxes(plan.fprop.result) || groups * plan.fprop.columns > kMostChannels) continue;
        if (plan.is_fused() && !is_all_boxes(plan)) continue;
        plan_crews(plan);
        for (plan.depth = 2; plan.depth <= kMaxDepth; ++plan.depth) {
          plan_memory(plan);
          if (plan.grid.shared_bytes > gpu.shared_bytes) break;
          emit(plan);
        }
      }
    }
  }
}

}  // namespace

void Family::candidates(const Problem& problem, Emit<Plan> emit) {
  Layer l{problem.fprop, problem.pass,
          problem.pass == kBackward ? problem.wgrad.prologue : problem.fprop.prologue,
          problem.pullback};
  // It takes a dgrad whole, and not as phases, whose taps run backward.
  if (l.pass == kWgrad || l.at.tap < 0 || !suits(l) || (l.pullback && l.pass != kBackward)) return;
  list_plans(l, problem.max_splits(), problem.gpu, emit);
  l.shares = l.can_share();
  if (l.shares) list_plans(l, problem.max_splits(), problem.gpu, emit);
}

Traits Family::traits(const Plan& plan) {
  return {"",
          {{{"windows", plan.windows},
            {"groups", plan.groups},
            {"period", plan.own.period.divisor()},
            {"rows", plan.rows},
            {"shares", plan.wgrad.shares},
            {"depth", plan.depth}}}};
}

}  // namespace jax_ops::dense::sm90_resident_16bit
