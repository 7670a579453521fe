// One custom call as a handler sees it, free of XLA's headers.
#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

#include "base/shape.h"
#include "base/types.h"
#include "device/runtime.h"

namespace jax_ops {

// An operand or a result. An optional one that was left out is false and has no data.
struct Buffer {
  bool present = false;
  void* data = nullptr;
  Type type = Type::kOpaque;
  int element_bytes = 0;
  Shape shape;

  explicit operator bool() const { return present; }
  int64_t elements() const { return present ? shape.elements() : 0; }
  int64_t bytes() const { return elements() * element_bytes; }

  bool overlaps(const Buffer& other) const {
    const auto first = reinterpret_cast<uintptr_t>(data),
               second = reinterpret_cast<uintptr_t>(other.data);
    return first < second ? second - first < uint64_t(bytes()) && other.bytes()
                          : first - second < uint64_t(other.bytes()) && bytes();
  }

  bool same_type(const Buffer& other) const {
    return type == other.type && element_bytes == other.element_bytes;
  }

  // These refuse a buffer that is present and differs.
  void expect_type(const char* name, Type expected) const {
    require(!present || type == expected, name, " has the wrong element type");
  }

  void expect_shape(const char* name, Shape expected) const {
    require(!present || shape == expected, name, " has shape ", shape, ", not ", expected);
  }

  void expect_like(const char* name, const Buffer& model) const {
    require(!present || same_type(model), name, " has the wrong element type");
    expect_shape(name, model.shape);
  }
};

// Each of these results may be the very buffer of one of these operands: in all of the handler's
// kernels, whoever writes an element of the one has read that of the other, and no one else will.
struct InPlace {
  std::initializer_list<size_t> operands, results;

  bool allows(size_t operand, size_t result) const {
    return std::ranges::count(operands, operand) && std::ranges::count(results, result);
  }
};

// The slots that a call has gained since its first release. It has all of them or none.
struct Added {
  size_t operands, results;
};

// Such buffers come from programs that were exported without the barriers of _core/lowering.py.
inline constexpr char kExportAgain[] = ". If this program was exported, export it again.";

class Call {
 public:
  virtual ~Call() = default;

  device::Stream stream;
  std::vector<Buffer> operands, results;

  // Every handler begins with this. It also refuses results that overlap operands.
  void expect_slots(size_t operand_count, size_t result_count, InPlace in_place = {},
                    Added added = {}) const {
    if (operands.size() > operand_count)
      operand_count += added.operands, result_count += added.results;
    require(operands.size() == operand_count && results.size() == result_count, "expected ",
            operand_count, " operand and ", result_count, " result slots, got ", operands.size(),
            " and ", results.size());
    for (size_t i = 0; i < operands.size() && !stream.only_loads; ++i) {
      for (size_t j = 0; j < results.size(); ++j) {
        const Buffer &from = operands[i], &to = results[j];
        if (!from.overlaps(to)) continue;
        const bool same = from.data == to.data && from.same_type(to) && from.shape == to.shape;
        require(same && in_place.allows(i, j), "result ", j, " overlaps operand ", i,
                ", which the kernel would overwrite while it reads it", kExportAgain);
      }
    }
  }

  // For the slots that are not optional.
  const Buffer& operand(size_t slot, const char* name) const {
    return needed(operands, slot, name);
  }
  const Buffer& result(size_t slot, const char* name) const { return needed(results, slot, name); }

  // For a slot that was added.
  Buffer added_operand(size_t slot) const {
    return slot < operands.size() ? operands[slot] : Buffer{};
  }

  virtual bool has(std::string_view attribute) const = 0;

  // Each refuses an attribute that is missing or of another type.
  virtual int64_t raw_integer(std::string_view name) const = 0;
  virtual double real(std::string_view name) const = 0;
  virtual Shape integers(std::string_view name) const = 0;
  virtual std::string_view raw_text(std::string_view name) const = 0;

  // Empty if it is absent.
  std::string_view text(std::string_view name) const { return has(name) ? raw_text(name) : ""; }

  int64_t integer(std::string_view name, int64_t low, int64_t high = kMaxExtent) const {
    const int64_t value = raw_integer(name);
    require(low <= value && value <= high, name, " = ", value, " is outside [", low, ", ", high,
            "]");
    return value;
  }

  bool flag(std::string_view name) const { return integer(name, 0, 1); }

 private:
  static const Buffer& needed(const std::vector<Buffer>& slots, size_t slot, const char* name) {
    require(slot < slots.size() && slots[slot].present, name, " is missing");
    return slots[slot];
  }
};

// The axes that vmap and sharding put in front of a kernel's own, counted as one.
class Instances {
 public:
  // `whole` has every instance, and `rank` axes of its own.
  Instances(const Buffer& whole, int rank) {
    require(whole.shape.rank() >= rank, "shape ", whole.shape, " has fewer than ", rank, " axes");
    shape_ = whole.shape.first(whole.shape.rank() - rank);
  }

  int rank() const { return shape_.rank(); }
  int64_t count() const { return shape_.elements(); }

  // A buffer's shape within one instance.
  Shape inner(const char* name, const Buffer& buffer, int own_rank) const {
    require(buffer.shape.rank() == rank() + own_rank, name, " has shape ", buffer.shape,
            " but needs rank ", rank() + own_rank);
    return buffer.shape.last(own_rank);
  }

  // Checks an operand's shape, and gives the elements between its instances: 0 if it is shared.
  int64_t stride(const char* name, const Buffer& buffer, Shape expected) const {
    if (!buffer) return 0;
    require(inner(name, buffer, expected.rank()) == expected, name, " has shape ", buffer.shape,
            " but must end in ", expected);
    const Shape leading = buffer.shape.first(rank());
    if (leading == shape_) return expected.elements();
    require(leading.elements() == 1, name, " has instances ", leading, ", not ", shape_, " or one");
    return 0;
  }

  // Checks the shape of a result, which cannot be shared.
  void expect(const char* name, const Buffer& buffer, Shape expected) const {
    stride(name, buffer, expected);
    require(!buffer || Shape(buffer.shape.first(rank())) == shape_, name, " needs instances ",
            shape_);
  }

 private:
  Shape shape_;
};

}  // namespace jax_ops
