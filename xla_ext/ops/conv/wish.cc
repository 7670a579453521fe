#include "ops/conv/wish.h"

#include <algorithm>
#include <cstdlib>
#include <random>

namespace jax_ops {
namespace {

constexpr std::string_view kPassNames[] = {"fprop", "dgrad", "wgrad", "backward", "step"};

}  // namespace

std::string Label::text() const {
  std::string all(family);
  if (!traits.kernel.empty()) all.append(" ").append(traits.kernel);
  all.append(" ").append(kPassNames[int(pass)]);
  for (const auto& [name, value] : traits.values) {
    if (!name.empty()) all.append(" ").append(name).append("=").append(std::to_string(value));
  }
  return all;
}

Wish::Wish(std::string_view text) : alternatives_(1) {
  for (size_t at = 0, end; at < text.size(); at = end + 1) {
    end = least(text.find_first_of(" |,@", at), text.size());
    const std::string word(text.substr(at, end - at));
    const size_t sign = word.find('=');
    auto& words = alternatives_.back().words;
    if (at > 0 && text[at - 1] == '@') {
      seed_ = std::atoll(word.c_str());
    } else if (!word.empty()) {
      words.push_back({word.substr(0, sign)});
      if (sign != word.npos) words.back().value = std::atoll(word.c_str() + sign + 1);
    }
    if (end < text.size() && (text[end] == '|' || text[end] == ','))
      alternatives_.push_back({alternatives_.back().rank + (text[end] == ',')});
  }
}

bool Wish::admits(std::string_view family) const {
  return std::ranges::any_of(alternatives_, [&](const Alternative& each) {
    return each.words.empty() || each.words[0].name == family;
  });
}

std::optional<int> Wish::rank(const Label& label) const {
  const auto has = [&](const Word& word) {
    if (!word.value)
      return word.name == label.family || word.name == label.traits.kernel ||
             word.name == kPassNames[int(label.pass)];
    return std::ranges::any_of(label.traits.values, [&](const Traits::Trait& trait) {
      return trait.value == *word.value && trait.name == word.name;
    });
  };
  for (const auto& [rank, words] : alternatives_) {
    if (std::ranges::all_of(words, has)) return rank;
  }
  return {};
}

std::optional<double> Wish::lot(const Label& label) const {
  if (!seed_) return {};
  uint64_t hash = *seed_ + label.family.size();
  for (const auto& [name, value] : label.traits.values)
    hash = std::minstd_rand(hash * 31 + value)() ^ hash >> 7;
  return 1 + hash % 1000003 / 2.1e6;
}

}  // namespace jax_ops
