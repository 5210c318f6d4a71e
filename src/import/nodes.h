#pragma once

#include "import/rules.h"
#include "import/scope.h"

namespace kiln {

/// The operators that could not be imported, gathered so that the user learns of them all at once.
class MissingOperators {
 public:
  void add(const std::string& problem, const Origin& origin);
  bool empty() const { return places_.empty(); }
  const std::string& first() const { return places_.front().first; }
  /// Throws UnsupportedError if there are any.
  void report() const;

 private:
  std::vector<std::pair<std::string, std::vector<std::string>>> places_;
};

/// Imports the nodes of the scope's graph, whose inputs are already defined.
void import_nodes(Scope& scope, MissingOperators& missing);

/// "aten.add.Tensor" for "torch.ops.aten.add.Tensor".
std::string_view operator_name(std::string_view target);

inline const Json& argument_at(const Json& node, size_t index) { return node.at("inputs").at(index).at("arg"); }

/// The schema's TensorArguments anywhere among a node's inputs, in order.
std::vector<const Json*> tensor_arguments(const Json& node);

// Each of these imports the node if it is of its kind, and says whether it did.
bool import_number(Scope& scope, const Json& node, std::string_view name);  // numbers.cpp
bool import_higher_order(Scope& scope, const Json& node, std::string_view name,
                         MissingOperators& missing);                         // control.cpp
bool import_by_rule(Scope& scope, const Json& node, std::string_view name);  // results.cpp
/// Throws UnsupportedError if the decomposition itself needs what Kiln lacks.
bool import_decomposed(Scope& scope, const Json& node);  // decomposition.cpp

/// Throws ShapeError unless `value` is what PyTorch recorded of the tensor `result`.
Value checked_against_record(Scope& scope, const Json& result, Value value);

}  // namespace kiln
