#include "ops/reduce/plan.h"

#include <numeric>

namespace jax_ops::reduce {
namespace {

// A second kernel costs as much as about this many more terms for each thread of the first.
constexpr int64_t kTermsBeforeSplit = 16;
constexpr int64_t kTermsPerRowThread = 8;
constexpr int64_t kRowTeamThreads = 256;
constexpr int64_t kRowBlockThreads = 128;
constexpr int64_t kColumnRows = 16, kFewColumnRows = 4;
constexpr int64_t kLineVectors = 8;  // in a cache line
// With this many columns, the GPU is full even if no threads share a sum.
constexpr int64_t kLoneSums = 1000000;
// A row is long if it has this many vectors. A thread then takes about so many of its sum.
constexpr int64_t kLongRowTerms = 48;
constexpr int64_t kTermsPerLongThread = 8;
// The second kernel adds this many parts in one round of loads.
constexpr int64_t kMostParts = 2048;
// A part is at least this many elements of a sum.
constexpr int64_t kSmallestPart = 32;

// What a plan may use.
struct Room {
  int64_t parts;  // of each sum, in the workspace
  int64_t multiprocessors;

  // Sums are split until the grid has about this many.
  int64_t threads() const { return multiprocessors * 1024; }
};

// Sorts the axes, except the innermost `skip`, into kept and summed.
void sort_axes(Plan& plan, const Layout& axes, int skip) {
  int64_t stride = 1;
  for (int axis = 0; axis < axes.rank(); stride *= axes.size(axis++)) {
    if (axis < skip) continue;
    (axes.stride(axis) == 0 ? plan.summed : plan.kept).add_outer(axes.size(axis), stride);
  }
}

void split(Plan& plan, int64_t tiles, int64_t wanted_blocks, int64_t sharers, int64_t limit) {
  const bool worth_it = plan.terms > sharers * kTermsBeforeSplit;
  const int64_t enough_work = plan.terms / (sharers * kBatch);
  const int64_t splits =
      worth_it ? clamped(wanted_blocks / tiles, 1, least(limit, enough_work)) : 1;
  plan.terms_per_split = round_up(ceil_div(plan.terms, splits), sharers);
  plan.parts = ceil_div(plan.terms, plan.terms_per_split);
  plan.splits = SmallDivider(plan.parts);
  plan.grid.blocks = tiles * plan.parts;
}

void plan_rows(Plan& plan, const Layout& axes, int vector, Room room, int max_threads) {
  sort_axes(plan, axes, 1);
  plan.row_length = axes.size(0);
  const bool ragged = plan.row_length % vector != 0;
  plan.variant = ragged ? Variant::kRaggedRows : Variant::kRows;
  plan.row_terms = Divider(ceil_div(plan.row_length + (ragged ? vector - 1 : 0), vector));
  plan.one_row = plan.summed.elements() == 1;
  plan.terms = plan.summed.elements() * plan.row_terms.divisor();

  // Few, short sums get large teams, which finish in one round of loads and with no second kernel.
  const int64_t spare = ceil_pow2(room.threads() / 4 / plan.outputs);
  const int64_t usual = least(ceil_pow2(ceil_div(plan.terms, kTermsPerRowThread)), kRowTeamThreads);
  int64_t team = most(usual, least<int64_t>(spare, max_threads));
  if (plan.terms > team * kTermsBeforeSplit) team = usual;
  team = least(team, ceil_pow2(ceil_div(plan.terms, 2)));
  plan.team = SmallDivider(team);
  plan.grid.threads = most(team, kRowBlockThreads);
  split(plan, ceil_div(plan.outputs, plan.grid.threads / team), room.threads() / plan.grid.threads,
        team, room.parts);
  plan.short_rows = plan.one_row && !ragged && plan.terms <= team * kBatch;
}

// Whether the plan has a second kernel or fills the GPU, so that latency is not what counts.
bool is_large(const Plan& plan, Room room) {
  return plan.parts > 1 || plan.grid.blocks * plan.grid.threads >= room.threads() / 2;
}

// Turns a plan for rows into one for long rows, where that is better. Many short blocks keep the
// memory busy to the end, which one wave of long ones does not.
void lengthen(Plan& plan, int vector, Room room) {
  const int64_t terms = plan.row_length / vector, rows = plan.summed.elements();
  if (plan.short_rows || terms < kLongRowTerms || most(terms, rows) > INT32_MAX / 2) return;
  if (!plan.one_row && !is_large(plan, room)) return;
  // One wave that is over in a few rounds has no tail to shorten.
  if (plan.parts > 1 && plan.terms_per_split <= plan.team.divisor() * kTermsBeforeSplit) return;
  int64_t team = plan.team.divisor(), parts = 1;
  if (is_large(plan, room)) {
    team = least<int64_t>(ceil_pow2(ceil_div(terms, kBatch)), kRowTeamThreads);
    // A lane for each element that lies outside the row's whole vectors.
    team = most<int64_t>(team, 2 * vector);
    if (plan.outputs * team < 2 * room.threads())
      parts =
          clamped(plan.terms / (team * kTermsPerLongThread), 1, least(room.parts, kMostParts / 2));
  }
  if (team < 2 * vector) return;
  plan.variant = Variant::kLongRows;
  plan.rows = rows;
  plan.rows_per_band = ceil_div(rows, parts);
  plan.terms_per_split = round_up(ceil_div(terms, most<int64_t>(parts / rows, 1)), team);
  plan.splits = SmallDivider(ceil_div(terms, plan.terms_per_split));
  plan.parts = ceil_div(rows, plan.rows_per_band) * plan.splits.divisor();
  plan.team = SmallDivider(team);
  plan.grid.threads = most(team, kRowBlockThreads);
  const int64_t tiles = ceil_div(plan.outputs, plan.grid.threads / team);
  plan.tiles = SmallDivider(least<int64_t>(tiles, INT32_MAX));
  plan.grid.blocks = tiles * plan.parts;
}

// Shares out `plan.outputs` columns, of which `adjacent` lie side by side in memory. Each split
// makes `copies` partial sums of every result.
void deal_columns(Plan& plan, int width, int64_t adjacent, int64_t copies, Room room, int results) {
  plan.variant = width > 1 ? Variant::kColumns : Variant::kScalarColumns;
  plan.terms = plan.summed.elements();
  const int64_t lanes = plan.outputs / width;
  const int64_t useful_rows = lanes >= kLoneSums ? 1 : ceil_pow2(ceil_div(plan.terms, kBatch));
  const int64_t blocks = room.multiprocessors * column_blocks(results);
  // Many columns get fewer rows, if that fits them in one wave.
  const int64_t fitting = ceil_pow2(blocks * kColumnThreads / lanes + 1) / 2;
  const int64_t usual_rows = fitting >= kFewColumnRows ? least(fitting, kColumnRows) : kColumnRows;
  int64_t team = least(lanes, kColumnThreads / least(useful_rows, usual_rows));
  // Adjacent threads stay on adjacent addresses: across a narrow kept axis, then down the sum.
  if (adjacent > 1) team = least(team, most(adjacent / width, kColumnThreads / useful_rows));
  int64_t rows = least(kColumnThreads / team, useful_rows);
  // A block then reads whole cache lines in each round, however narrow the array is.
  if (rows > kColumnRows) rows -= rows % kLineVectors;
  plan.team = SmallDivider(team);
  plan.grid.threads = team * rows;
  split(plan, ceil_div(lanes, team), blocks, rows, least(room.parts, kMostParts) / copies);
  plan.parts *= copies;
}

void plan_columns(Plan& plan, const Layout& axes, int vector, Room room, int results) {
  sort_axes(plan, axes, 0);
  const int64_t adjacent = axes.stride(0) != 0 ? axes.size(0) : 1;
  deal_columns(plan, adjacent % vector == 0 ? vector : 1, adjacent, 1, room, results);
}

// Where the outermost axis is summed, all that lies inside it can be read as columns, and several
// such periods side by side make whole vectors. Columns of one result become its partial sums.
bool plan_folded(Plan& plan, const Layout& axes, int vector, Room room, int results) {
  const int outermost = axes.rank() - 1;
  if (outermost == 0 || axes.stride(outermost) != 0) return false;
  const int64_t period = plan.elements / axes.size(outermost);
  const int64_t fold = vector / std::gcd<int64_t>(vector, period);
  const int64_t copies = fold * period / plan.outputs;
  if (fold > axes.size(outermost) ||
      copies > least(outermost == 1 ? room.parts / 4 : room.parts, kMostParts))
    return false;
  int64_t stride = plan.outputs;
  for (int axis = 0; axis < outermost; ++axis) {
    plan.places.add_outer(axes.size(axis), axes.stride(axis) ? axes.stride(axis) : stride);
    if (axes.stride(axis) == 0) stride *= axes.size(axis);
  }
  plan.places.add_outer(fold, stride);
  plan.scatters = outermost > 1;
  plan.outputs *= copies;
  plan.kept.add_outer(plan.outputs, 1);
  plan.summed.add_outer(axes.size(outermost) / fold, plan.outputs);
  plan.left_over = plan.elements % plan.outputs;
  deal_columns(plan, vector, plan.outputs, copies, room, results);
  return true;
}

}  // namespace

Plan make_plan(Shape from, Shape to, Type type, int element_bytes, int results,
               int64_t workspace_bytes, device::Gpu gpu) {
  Plan plan{};
  plan.elements = from.elements();
  plan.outputs = to.elements();
  const Layout axes = Layout::broadcast(to, from);
  const int vector = kVectorBytes / element_bytes;
  const Room room{parts_that_fit(workspace_bytes, plan.outputs * results, type),
                  gpu.multiprocessors};
  if (results == 1) plan.slabs = find_slabs(axes, element_bytes, gpu.multiprocessors);
  if (plan.slabs) {
    plan.parts = 1;
    plan.grid = {plan.slabs->blocks(), Slabs::kThreads, plan.slabs->shared_bytes};
    return plan;
  }
  Plan folded = plan;
  const bool long_rows = axes.size(0) % vector == 0 || axes.size(0) > 2 * vector;
  if (axes.stride(0) == 0 && long_rows) {
    plan_rows(plan, axes, vector, room, max_row_threads(results));
    lengthen(plan, vector, room);
  } else {
    plan_columns(plan, axes, vector, room, results);
  }
  // Folding needs a second kernel, which a small sum over several axes is better without.
  const bool short_and_ragged =
      plan.variant == Variant::kRaggedRows && axes.size(0) < kLongRowTerms * vector;
  if ((plan.variant == Variant::kScalarColumns || short_and_ragged) &&
      (axes.rank() == 2 || is_large(plan, room)) &&
      plan_folded(folded, axes, vector, room, results))
    plan = folded;
  const int per_thread = plan.variant == Variant::kColumns ? vector : 1;
  plan.grid.shared_bytes = plan.grid.threads * per_thread * results * accumulator_bytes(type);
  return plan;
}

int64_t workspace_bytes(int64_t elements, int64_t outputs, int results, bool f64) {
  if (outputs == 0) return 0;
  const Type type = f64 ? Type::kF64 : Type::kF32;
  const int64_t parts = least(elements / outputs / kSmallestPart,
                              parts_that_fit(kMaxWorkspaceBytes, outputs * results, type));
  return parts <= 1 ? 0 : partial_bytes(parts, outputs * results, type);
}

}  // namespace jax_ops::reduce
