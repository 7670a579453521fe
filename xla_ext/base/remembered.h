// For plans that take longer to find than their kernels take to run.
#pragma once

#include <map>
#include <tuple>

namespace jax_ops {

// kFunction(arguments...), which each thread works out once. It lasts until the thread's next call.
template <auto kFunction, typename... Arguments>
const auto& remembered(const Arguments&... arguments) {
  constexpr unsigned kMostResults = 4096;
  thread_local std::map<std::tuple<Arguments...>, decltype(kFunction(arguments...))> results;
  const std::tuple key(arguments...);
  if (const auto found = results.find(key); found != results.end()) return found->second;
  if (results.size() == kMostResults) results.clear();
  return results.emplace(key, kFunction(arguments...)).first->second;
}

}  // namespace jax_ops
