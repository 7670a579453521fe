// Split on the CPU. XLA compiles one custom call far faster than a fusion for each part.
#include <cstring>

#include "ops/split/buffers.h"

namespace jax_ops::split {
namespace {

// A band of rows keeps the lines of the whole array in cache while its parts are visited.
constexpr int64_t kBandRows = 16;

void copy(const Call& call, Direction direction) {
  const Cut cut = read_cut(call, direction);
  for (int64_t top = 0; top < cut.rows && !cut.parts.empty(); top += kBandRows) {
    char* column = cut.whole;
    for (const Part& part : cut.parts) {
      for (int64_t row = top; row < least(top + kBandRows, cut.rows); ++row) {
        char* in_whole = column + row * cut.row_bytes;
        if (direction == Direction::kSplit) {
          std::memcpy(part.data + row * part.row_bytes, in_whole, part.row_bytes);
        } else if (part.data) {
          std::memcpy(in_whole, part.data + row * part.row_bytes, part.row_bytes);
        } else {
          std::memset(in_whole, 0, part.row_bytes);
        }
      }
      column += part.row_bytes;
    }
  }
}

}  // namespace

void handle_host_split(const Call& call) { copy(call, Direction::kSplit); }
void handle_host_join(const Call& call) { copy(call, Direction::kJoin); }

}  // namespace jax_ops::split
