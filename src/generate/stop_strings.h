#pragma once

#include <span>

#include "generate/settings.h"

namespace kiln::generation {

/// Finds strings in the text of tokens, going by the tokenizer in a program's metadata.
class StopStrings {
 public:
  StopStrings(std::vector<std::string> strings, const std::map<std::string, std::string>& metadata);

  /// Whether one of them ends within the text of `token`, when that follows `before`.
  bool are_reached(std::span<const int64_t> before, int64_t token) const;

 private:
  std::vector<std::string> strings_;
  /// The bytes that each token stands for in the middle of a text.
  std::shared_ptr<const std::vector<std::string>> pieces_;
};

}  // namespace kiln::generation
