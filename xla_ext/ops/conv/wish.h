// The names of plans, and the attribute `plan` by which tests and the benchmark force one.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ops/conv/family.h"

namespace jax_ops {

struct Label {
  std::string_view family;
  Pass pass;
  Traits traits;

  // Such as "few_channels gather dgrad blocks=132".
  std::string text() const;
};

// A plan meets a wish if its label has all the words of some alternative, of which the first is its
// family. "|" parts alternatives that are as good as each other, and "," puts worse ones behind
// them. An empty one takes every plan. After "@" may come a seed, which draws among the plans in
// place of their estimates.
class Wish {
 public:
  explicit Wish(std::string_view text);

  bool admits(std::string_view family) const;

  // How many commas come before the first alternative that the plan meets.
  std::optional<int> rank(const Label&) const;

  // In [1, 1.5), so that one plan beats any two. Empty if there is no seed.
  std::optional<double> lot(const Label&) const;

 private:
  struct Word {
    std::string name;
    std::optional<int64_t> value;
  };
  struct Alternative {
    int rank;
    std::vector<Word> words;
  };

  std::vector<Alternative> alternatives_;
  std::optional<uint64_t> seed_;
};

}  // namespace jax_ops
