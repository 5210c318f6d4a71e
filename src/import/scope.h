#pragma once

#include <set>
#include <unordered_map>

#include "formats/json.h"
#include "import/aliasing.h"
#include "ir/dim_parser.h"

namespace kiln {

/// Thrown on meeting the result of an operator that was already refused.
struct AlreadyRefused {};

/// What the import of one method shares across its nested graphs.
struct MethodContext {
  Graph graph;
  /// By PyTorch's names for them.
  std::map<std::string, Dim> symbols;
  std::unordered_map<std::string, Dim> parsed;
  std::optional<Value> random_state;
  int64_t random_streams = 0;
};

/// The named values of one graph in the JSON.
class Scope {
 public:
  Scope(MethodContext& context, const Json& graph, bool tracks_gradients)
      : context_(context), json_(graph), tracks_gradients_(tracks_gradients) {}

  MethodContext& context() const { return context_; }
  Graph& graph() const { return context_.graph; }
  const Json& json() const { return json_; }
  /// False under no_grad.
  bool tracks_gradients() const { return tracks_gradients_; }

  /// `argument` is the schema's TensorArgument.
  TensorRef& tensor(const Json& argument);
  void define(const Json& argument, const TensorRef& tensor);
  const Json& metadata_of(const Json& argument) const;
  /// The type that PyTorch recorded.
  Type type_of(const Json& argument) const;

  /// A whole or real number or a truth value, fixed or symbolic.
  Dim number(const Json& argument) const;

 private:
  Dim expression(const Json& symbolic) const;

  MethodContext& context_;
  const Json& json_;
  bool tracks_gradients_;
  std::unordered_map<std::string, TensorRef> tensors_;
};

}  // namespace kiln
