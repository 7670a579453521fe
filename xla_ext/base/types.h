// Element types, and the step from a run-time type to a template argument.
#pragma once

#include <cstdint>
#include <type_traits>

#include "base/error.h"

namespace jax_ops {

struct f16 {
  uint16_t bits;
};

struct bf16 {
  uint16_t bits;
};

// kOpaque stands for the types that are only ever moved: complex and float8.
enum class Type : uint8_t {
  kF16,
  kBF16,
  kF32,
  kF64,
  kS8,
  kS16,
  kS32,
  kS64,
  kU8,
  kU16,
  kU32,
  kU64,
  kBool,
  kOpaque
};

constexpr bool is_float(Type type) { return type <= Type::kF64; }

// The type in which sums of T are kept.
template <typename T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

constexpr Type accumulator_type(Type type) { return type == Type::kF64 ? type : Type::kF32; }
constexpr int accumulator_bytes(Type type) { return type == Type::kF64 ? 8 : 4; }

// Each visit_* calls `visit(T{})` with the T that its first argument stands for.
template <typename Visit>
void visit_narrow_float(Type type, Visit visit) {
  if (type == Type::kF16) return visit(f16{});
  if (type == Type::kBF16) return visit(bf16{});
  if (type == Type::kF32) return visit(float{});
  refuse("the element type is not a supported floating-point type");
}

template <typename Visit>
void visit_float(Type type, Visit visit) {
  if (type == Type::kF64) return visit(double{});
  visit_narrow_float(type, visit);
}

template <typename Visit>
void visit_number(Type type, Visit visit) {
  if (type == Type::kS8) return visit(int8_t{});
  if (type == Type::kS16) return visit(int16_t{});
  if (type == Type::kS32) return visit(int32_t{});
  if (type == Type::kS64) return visit(int64_t{});
  if (type == Type::kU8) return visit(uint8_t{});
  if (type == Type::kU16) return visit(uint16_t{});
  if (type == Type::kU32) return visit(uint32_t{});
  if (type == Type::kU64) return visit(uint64_t{});
  visit_float(type, visit);
}

template <typename Visit>
void visit_word(int bytes, Visit visit) {
  if (bytes == 1) return visit(uint8_t{});
  if (bytes == 2) return visit(uint16_t{});
  if (bytes == 4) return visit(uint32_t{});
  if (bytes == 8) return visit(uint64_t{});
  refuse("no word has ", bytes, " bytes");
}

// Calls `visit` with `index`, which is below kCount, as a std::integral_constant.
template <int kCount, typename Visit>
void visit_index(int index, Visit visit) {
  if constexpr (kCount > 0) {
    if (index == kCount - 1) return visit(std::integral_constant<int, kCount - 1>{});
    visit_index<kCount - 1>(index, visit);
  }
}

// Calls `visit` with std::true_type or std::false_type.
template <typename Visit>
void visit_flag(bool flag, Visit visit) {
  flag ? visit(std::true_type{}) : visit(std::false_type{});
}

}  // namespace jax_ops
