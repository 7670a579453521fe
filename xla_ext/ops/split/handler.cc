#include "ops/split/buffers.h"

namespace jax_ops::split {
namespace {

void copy(const Call& call, Direction direction) {
  const Cut cut = read_cut(call, direction);
  const size_t capacity =
      device::max_parameter_bytes() == device::kMostParameterBytes ? kManyParts : kFewParts;
  char* column = cut.whole;
  for (std::span<const Part> rest = cut.parts; !rest.empty();) {
    const auto parts = rest.first(least(rest.size(), capacity));
    const Plan plan = make_plan(column, cut.rows, cut.row_bytes, parts, device::current_gpu());
    launch(call.stream, direction, plan, parts);
    column += plan.width * plan.word_bytes;
    rest = rest.subspan(parts.size());
  }
}

}  // namespace

void handle_split(const Call& call) { copy(call, Direction::kSplit); }
void handle_join(const Call& call) { copy(call, Direction::kJoin); }

}  // namespace jax_ops::split
