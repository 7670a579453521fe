// Errors travel as exceptions up to the FFI boundary, which hands them to XLA.
#pragma once

#include <sstream>
#include <stdexcept>

namespace jax_ops {

template <typename... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

template <typename... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) refuse(parts...);
}

}  // namespace jax_ops
