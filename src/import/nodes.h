#pragma once

#include "import/scope.h"

namespace kiln {

/// The operators that could not be imported, gathered so that the user learns of them all at once.
class Refusals {
 public:
  void add(const std::string& problem, const Origin& origin);
  bool empty() const { return places_.empty(); }
  /// Throws UnsupportedError if there are any.
  void report() const;

 private:
  std::vector<std::pair<std::string, std::vector<std::string>>> places_;
};

/// Imports the nodes of the scope's graph, whose inputs are already defined.
void import_nodes(Scope& scope, Refusals& refusals);

}  // namespace kiln
