// A call that does not come from XLA: Python asks for its plans, or the benchmark runs it.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <variant>

#include "base/integer.h"
#include "ffi/call.h"

namespace jax_ops {

class DirectCall : public Call {
 public:
  // A slot's shape, NumPy's name for its type, its element's bytes, and its address.
  using Slot = std::optional<std::tuple<std::vector<int64_t>, std::string, int, uintptr_t>>;
  using Attribute = std::variant<int64_t, double, std::string, std::vector<int64_t>>;
  using Attributes = std::map<std::string, Attribute, std::less<>>;

  DirectCall(std::vector<Slot> inputs, std::vector<Slot> outputs, Attributes attributes)
      : inputs_(std::move(inputs)),
        outputs_(std::move(outputs)),
        attributes_(std::move(attributes)) {
    for (const Slot& slot : inputs_) operands.push_back(view(slot));
    for (const Slot& slot : outputs_) results.push_back(view(slot));
  }

  DirectCall(const DirectCall&) = delete;

  int64_t raw_integer(std::string_view name) const override { return attribute<int64_t>(name); }
  double real(std::string_view name) const override { return attribute<double>(name); }
  Shape integers(std::string_view name) const override {
    return attribute<std::vector<int64_t>>(name);
  }

  std::string_view raw_text(std::string_view name) const override {
    return attribute<std::string>(name);
  }

  bool has(std::string_view name) const override { return attributes_.contains(name); }

 private:
  static Buffer view(const Slot& slot) {
    static const std::map<std::string, Type> kTypes = {
        {"float16", Type::kF16}, {"bfloat16", Type::kBF16}, {"float32", Type::kF32},
        {"float64", Type::kF64}, {"uint8", Type::kU8},      {"int32", Type::kS32}};
    if (!slot) return {};
    const auto& [shape, type, element_bytes, address] = *slot;
    require(kTypes.contains(type), "no convolution takes ", type);
    int64_t span = 1;
    for (const int64_t extent : shape) span = checked_product(span, most<int64_t>(extent, 1));
    return {true, reinterpret_cast<void*>(address), kTypes.at(type), element_bytes, shape};
  }

  template <typename T>
  const T& attribute(std::string_view name) const {
    const auto found = attributes_.find(name);
    const T* value = found == attributes_.end() ? nullptr : std::get_if<T>(&found->second);
    require(value, "attribute ", name, " is missing or has the wrong type");
    return *value;
  }

  std::vector<Slot> inputs_, outputs_;
  Attributes attributes_;
};

}  // namespace jax_ops
