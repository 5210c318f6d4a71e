#pragma once

#include <set>

#include "ir/module.h"

namespace kiln::exporting {

/// Hands out names, each once.
class Names {
 public:
  std::string distinct(const std::string& wanted);

 private:
  std::set<std::string> taken_;
};

/// The name of each output, and then of each input that the method changes.
std::vector<std::string> result_names(const Method& method);

}  // namespace kiln::exporting
