#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "base/remembered.h"
#include "ops/dense/slim_sizing.h"

namespace jax_ops::dense {
namespace {

// With fewer, most of a step or of the columns would be empty.
constexpr int64_t kFewestChannels = 5;
// Unless a tile's runs lie a dilation apart, its windows reach no farther than this.
constexpr int64_t kLongestReach = 1024;
// Keeps a place's key, a multiple of the dilation, well within 32 bits.
constexpr int64_t kLongestDilation = 1 << 17;
constexpr int kMostChannels = 256;
// The result's lines have the best of so many pitches. With a correlation they have the shortest,
// since a longer tile is the better use of shared memory.
constexpr int kResultPitches = 4;
// A line takes so many more instructions to store than to fetch.
constexpr double kStoringShare = 1.3;

enum Task { kForward, kTransposed, kBackward };

// The convolution from x to y, and what is wanted of it.
struct Layer : Product {
  Task task;
  bool shares = false;  // as in SlimCorrelation

  int64_t summed() const { return task == kForward ? channels : outs; }
  int64_t made() const { return task == kForward ? outs : channels; }

  int octets() const { return ceil_div(channels, kOctet); }
  int jobs() const { return ceil_div(octets() * taps, 8); }

  // Each job must have as many taps as the last, at the same distances.
  bool can_share() const {
    return task == kBackward && stride == 1 && 8 % octets() == 0 && jobs() > kSlimCorrelationTeams;
  }

  // How far a job's windows lie past the tile's own, so that its taps meet x where those of its
  // team's first job do. The windows that this leaves out before a row meet only padding.
  int64_t shift(int job) const {
    if (!shares) return 0;
    const int64_t abreast = 8 / octets(), team = job % kSlimCorrelationTeams;
    return most<int64_t>(pad - ((team + 1) * abreast - 1) * dilation, 0) -
           (job - team) * abreast * dilation;
  }

  int64_t lag() const { return -least<int64_t>(least(shift(jobs() - 1), shift(jobs() - 2)), 0); }

  // The windows of a row that the tiles must cover. Jobs of one tap never lag behind x.
  int64_t covered() const {
    const int64_t of_x = ceil_div(x.length, stride), of_dy = count + (octets() < 8 ? lag() : 0);
    return task == kForward ? count : task == kTransposed ? of_x : most(of_dy, of_x);
  }

  // The windows before and after a tile's own that reach its part of x.
  int64_t lead(int64_t reach, int64_t low) const {
    return most(most<int64_t>(reach - low, 0) / stride, lag());
  }
  int64_t trail(int64_t low) const { return ceil_div(low, stride); }
};

bool suits(const Layer& l) {
  const int64_t reach = (l.taps - 1) * l.dilation, widest = l.sets * most(l.channels, l.outs);
  if (l.element_bytes != 2 || !suits_tensor_cores(l) || !suits_boxes(l)) return false;
  if (least(l.channels, l.outs) < kFewestChannels || l.made() > kSlimColumns) return false;
  if (l.task == kBackward && l.outs > kSlimColumns) return false;
  if (l.taps > kSlimTaps || l.taps * ceil_div(l.summed(), kSlimStep) > kSlimSteps) return false;
  if (l.stride > (l.dilation > 1 ? 1 : kSlimStride) || l.pad < 0 || l.pad > reach) return false;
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
    if (l.task != kForward) {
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

void plan_inputs(SlimPlan& plan, const Layer& l, const Cut& cut) {
  const int reach = (l.taps - 1) * cut.dilation, lead = l.lead(reach, cut.pad);
  if (l.task != kTransposed) {
    plan.inputs[l.task == kBackward] =
        input_of(l.x, cut, l.stride, cut.pad, (cut.windows - 1) * l.stride + reach + 1,
                 plan.sets * l.channels, l.sets * l.channels);
  }
  if (l.task != kForward) {
    plan.inputs[0] = input_of(l.y, cut, 1, lead, lead + cut.windows + l.trail(cut.pad),
                              plan.sets * l.outs, l.sets * l.outs);
  }
}

// Tap k of window t meets position t * stride + k * dilation - pad.
void plan_steps(SlimProduct& p, const SlimInput& input, const Layer& l, const Cut& cut) {
  int step = 0;
  for (int phase = 0; phase < p.phases; ++phase) {
    for (int tap = 0; tap < l.taps; ++tap) {
      const int offset = tap * cut.dilation - cut.pad;
      if (l.task != kForward && (phase - offset) % l.stride) continue;
      const int slot = slot_of(input, l.task == kForward ? offset : (phase - offset) / l.stride);
      p.tap_steps[tap] = step;
      for (int i = 0; i < p.steps_of_tap; ++i)
        p.step_slots[step++] = slot + 2 * i * input.strip_slots;
    }
    p.phase_steps[phase + 1] = step;
  }
}

void plan_result(SlimProduct& p, const Layer& l, const Cut& cut, int sets) {
  const Signal& signal = l.task == kForward ? l.y : l.x;
  const int places = cut.windows * p.phases;
  Spans& spans = p.result;
  spans = spans_of(signal, cut.runs_of(signal.length, p.phases, 0, places), sets * p.outs,
                   l.sets * p.outs, l.task == kBackward ? 1 : kResultPitches);
  p.results = 1 + (l.before != nullptr);
  if (!has_boxes(signal, cut, spans.channels)) return;
  const bool last = signal.channels_last();
  p.has_matrices = last || p.phases == 1;
  // A matrix puts outs and rows that do not exist in their places too.
  const int channels = sets * p.columns, period = spans.runs.period.divisor();
  if (last) {
    box_positions(spans, channels, period);
    const int end = places / period * spans.run_pitch + places % period * spans.line_pitch;
    spans.bytes = most<int>(spans.bytes, round_up(2 * end, kBoxAlignment));
  } else {
    box_channels(spans, channels, least(spans.runs.length, kTileRows));
    spans.swizzled = spans.line_pitch == kTileRows;
  }
}

void plan_product(SlimPlan& plan, const Layer& l, const Cut& cut) {
  SlimProduct& p = plan.product;
  const bool forward = l.task == kForward;
  p.teams = kSlimMultiplierTeams - plan.correlates * kSlimCorrelationTeams;
  p.channels = l.summed(), p.outs = l.made(), p.columns = round_up(p.outs, kSlimStep);
  p.phases = forward ? 1 : l.stride, p.taps = l.taps,
  p.steps_of_tap = ceil_div(p.channels, kSlimStep);
  p.set_stride = l.at.set, p.out_stride = forward ? l.at.out : l.at.channel;
  p.channel_stride = forward ? l.at.channel : l.at.out;
  const int pairs = p.steps_of_tap * kOctet;
  p.inner = SmallDivider(forward ? pairs : p.columns),
  p.outer = SmallDivider(forward ? p.columns : pairs);
  p.row_tiles = SmallDivider(cut.windows / kTileRows), p.jobs = p.phases * p.row_tiles.divisor();
  p.set_bytes = p.taps * p.steps_of_tap * (p.columns + 1) * kStepBytes;
  plan_steps(p, plan.inputs[0], l, cut);
  plan_result(p, l, cut, plan.sets);
}

bool plan_correlation(SlimPlan& plan, const Layer& l, const Cut& cut) {
  SlimCorrelation& c = plan.correlation;
  c.channels = l.channels, c.outs = l.outs, c.taps = l.taps, c.units = l.octets() * l.taps;
  c.columns = round_up(c.outs, kSlimStep), c.jobs = plan.sets * l.jobs();
  c.jobs_of_set = SmallDivider(l.jobs()), c.octets = SmallDivider(l.octets());
  c.summed_strips = (-c.units & 7) >= 2 ? 0 : plan.inputs[0].strips;
  c.first_slot = slot_of(plan.inputs[0], 0);
  for (int tap = 0; tap < l.taps; ++tap)
    c.slots[tap] = slot_of(plan.inputs[1], tap * cut.dilation - cut.pad);
  c.shares = l.shares, c.lag = l.lag(), c.advance = l.shift(0);
  for (int job = 0; job < least<int>(l.jobs(), std::size(c.shifts)); ++job)
    c.shifts[job] = l.shift(job);
  // Each warp sums sixteen outs of dy.
  return c.jobs <= kSlimCorrelationTeams * slim_jobs(c.columns, l.shares) &&
         plan.sets * c.columns <= kSlimCorrelationTeams * kTileRows;
}

// Gives each crew a warp, and then the others one by one to whichever crew is the busiest.
void plan_crews(SlimPlan& plan) {
  struct Duty {
    SlimCrew& crew;
    double work;
    int warps = 1;
  };
  std::vector<Duty> duties;
  for (SlimInput& input : std::span(plan.inputs, 1 + plan.correlates)) {
    duties.push_back({input.copiers, copying_work(input)});
    duties.push_back({input.turners, turning_work(input)});
  }
  duties.push_back(
      {plan.product.result.copiers, kStoringShare * copying_work(plan.product.result)});
  for (int given = duties.size(); given < kSlimMovers; ++given)
    ++std::ranges::max_element(duties, {}, [](const Duty& d) { return d.work / d.warps; })->warps;
  int next = 0;
  for (const Duty& duty : duties)
    duty.crew = {std::exchange(next, next + duty.warps), SmallDivider(duty.warps)};
}

void plan_memory(SlimPlan& plan) {
  int64_t bytes = 0;
  const auto take = [&](int64_t more) {
    return std::exchange(bytes, round_up(bytes + more, kBoxAlignment));
  };
  SlimProduct& p = plan.product;
  SlimCorrelation& c = plan.correlation;
  p.result.offset = take(2 * p.results * p.result.bytes);  // first, for a swizzle's alignment
  p.weights_offset = take(plan.sets * p.set_bytes);
  p.biases_offset = take(plan.sets * p.columns * sizeof(float));
  p.places_offset = take(p.jobs * kTeamThreads * sizeof(uint32_t));
  c.staged_offset = bytes, c.staged_pitch = odd_pitch(c.channels * c.taps, 4);
  for (SlimInput& input : plan.inputs) {
    const int table_bytes = input.chunks * kWarp * sizeof(int);
    input.table_offset = take(table_bytes);
    input.keys_offset = take((input.reading != Reading::kMatrices) * table_bytes);
    input.offset = take(plan.depth * input.bytes),
    input.strips_offset = take(2 * input.strips_bytes);
  }
  take(most<int64_t>(
      c.staged_offset + plan.sets * c.outs * (c.staged_pitch + 1) * int{sizeof(float)} - bytes, 0));
  plan.records_offset = take(kSlimRecords * kSlimRecordBytes),
  plan.arrivals_offset = take(kArrivalsBytes);
  plan.grid.shared_bytes = bytes;
}

bool fits_boxes(const Spans& spans) {
  return !spans.boxes || (2 * spans.line_pitch <= device::Boxes::kMaxLineBytes &&
                          spans.box_lines <= device::Boxes::kMaxLines);
}

bool plan_grid(SlimPlan& plan, const Layer& l, const Cut& cut, int64_t max_parts) {
  const int abreast = cut.kind == Cut::kComb ? cut.step / cut.period : 1;
  plan.rows = cut.kind == Cut::kRows ? cut.runs : 1, plan.leap = cut.windows * abreast;
  const int64_t tiles = ceil_div(l.covered(), plan.leap) * abreast, set_tiles = l.sets / plan.sets;
  const int64_t items = ceil_div(l.batch, plan.rows) * tiles, others = l.groups * set_tiles;
  if (items > kMaxCount || others > kMaxCount) return false;
  plan.items = items, plan.batch = l.batch;
  plan.covered = cut.kind == Cut::kPiece ? l.covered() : INT32_MAX;
  plan.parts = clamped(kNominalMultiprocessors / others, 1, least(items, max_parts));
  plan.abreast = SmallDivider(abreast), plan.window_tiles = SmallDivider(tiles);
  plan.set_tiles = SmallDivider(set_tiles), plan.groups = SmallDivider(l.groups);
  plan.grid = {others * plan.parts, kSlimThreads};
  return true;
}

void improve(std::optional<SlimPlan>& best, const Layer& l, int64_t max_parts, int shared_bytes) {
  const bool packs = !l.shares && l.channels % kSlimStep == 0 && l.outs % kSlimStep == 0;
  for (int sets = 1; sets <= (packs ? 8 : 1); ++sets) {
    if (l.sets % sets) continue;
    for (const int windows : {64, 128, 192, 256, 384, 512}) {
      for (const Cut& cut : cuts_of(l, windows)) {
        SlimPlan plan{};
        plan.type = l.type, plan.windows = windows, plan.sets = sets;
        plan.correlates = l.task == kBackward, plan.own = cut.runs_of(l.count, 1, 0, windows);
        plan_inputs(plan, l, cut);
        if (!std::ranges::all_of(plan.inputs, fits_boxes)) continue;
        if (plan.correlates && !plan_correlation(plan, l, cut)) continue;
        if (!plan_grid(plan, l, cut, max_parts)) continue;
        plan_product(plan, l, cut);
        if (!fits_boxes(plan.product.result) || sets * plan.product.columns > kMostChannels)
          continue;
        plan_crews(plan);
        for (plan.depth = 2; plan.depth <= kSlimDepth; ++plan.depth) {
          plan_memory(plan);
          if (plan.grid.shared_bytes > shared_bytes) break;
          plan.cycles = cycles_of(plan);
          if (!best || plan.cycles < best->cycles) best = plan;
        }
      }
    }
  }
}

std::optional<SlimPlan> fastest(const Product& p, Task task, int64_t max_parts, int shared_bytes) {
  std::optional<SlimPlan> best;
  Layer l{p, task};
  improve(best, l, max_parts, shared_bytes);
  l.shares = l.can_share();
  if (l.shares) improve(best, l, max_parts, shared_bytes);
  return best;
}

void use_array(Spans& spans, const Windows& w, const Signal& signal) {
  spans.signal = signal;
  spans.size = (signal.group_stride ? w.groups : 1) * w.batch * signal.batch_stride;
}

std::optional<SlimPlan> plan_task(const Product& p, Task task, int64_t max_parts,
                                  int shared_bytes) {
  if (!suits({p, task})) return {};
  Product key = without_arrays(p);
  static char wanted;  // stands for any array
  if (p.before) key.before = &wanted;
  auto plan = remembered<fastest>(key, task, max_parts, shared_bytes);
  if (!plan) return {};
  SlimProduct& product = plan->product;
  use_array(plan->inputs[0], p, task == kForward ? p.x : p.y);
  use_array(product.result, p, task == kForward ? p.y : p.x);
  product.weight = p.weight, product.bias = p.bias, product.before = p.before;
  if (task == kForward) product.activation = p.activation;
  return plan;
}

}  // namespace

std::optional<SlimPlan> plan_slim(const Product& p, int shared_bytes) {
  return plan_task(p, kForward, INT32_MAX, shared_bytes);
}

std::optional<SlimPlan> plan_slim_transposed(const Product& p, const Correlation* c,
                                             int64_t max_parts, int shared_bytes) {
  if (!c) return plan_task(p, kTransposed, INT32_MAX, shared_bytes);
  auto plan = plan_task(p, kBackward, max_parts, shared_bytes);
  if (!plan) return {};
  use_array(plan->inputs[1], *c, c->x);
  if (!c->sums.of[1].data) plan->correlation.summed_strips = 0;
  return plan;
}

}  // namespace jax_ops::dense
