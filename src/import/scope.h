#pragma once

#include <array>
#include <set>
#include <unordered_map>

#include "formats/json.h"
#include "import/aliasing.h"
#include "import/aten_call.h"
#include "ir/dim_parser.h"

namespace kiln {

/// Thrown on meeting the result of an operator that was already refused.
struct AlreadyRefused {};

/// What PyTorch's names for symbols stand for.
struct SymbolTable {
  std::map<std::string, Dim> known;
  /// Numbers read from the data. Each becomes a symbol only if it is used as a size, since that splits the plan.
  std::map<std::string, Value> waiting;
  std::unordered_map<std::string, Dim> parsed;
  /// The program's `range_constraints`, if they are about these names.
  const Json* ranges = nullptr;
};

/// The lower bound of a number from the data, which leaves room for arithmetic on it.
constexpr int64_t kLeastNumber = -(int64_t{1} << 62);

/// A graph that is being built: a method's, or that of a branch or loop in it.
struct GraphContext {
  Graph graph;
  bool is_subgraph = false;
  std::optional<Value> random_state;
  int64_t random_streams = 0;
  /// How many of each mask's elements are true.
  std::map<NodeId, Dim> counts;
};

/// What the `with` blocks around some nodes have set.
struct Mode {
  bool tracks_gradients = true;
  bool autocasts = false;
  /// How many graphs and decompositions enclose them.
  int depth = 0;
  /// The operators whose decompositions those are.
  std::set<std::string> decomposing;
};

/// The named values of one graph in the JSON. A complex tensor is two real ones.
class Scope {
 public:
  Scope(GraphContext& context, SymbolTable& symbols, const Json& graph, Mode mode)
      : context_(context), symbols_(symbols), json_(graph), mode_(std::move(mode)) {}

  GraphContext& context() const { return context_; }
  SymbolTable& symbols() const { return symbols_; }
  Graph& graph() const { return context_.graph; }
  const Json& json() const { return json_; }
  const Mode& mode() const { return mode_; }
  /// The mode for a graph inside this one. Throws UnsupportedError if they nest too deeply.
  Mode inner_mode() const;

  /// `argument` is the schema's TensorArgument.
  TensorRef& tensor(const Json& argument, Part part = Part::Real);
  void define(const Json& argument, const TensorRef& tensor, Part part = Part::Real);
  /// For a result that only PyTorch's backward pass needs: using it is refused.
  void withhold(const Json& argument);
  const Json& metadata_of(const Json& argument) const;
  bool is_complex(const Json& argument) const;
  /// The parts that the tensor has.
  std::span<const Part> parts_of(const Json& argument) const;
  /// The type that PyTorch recorded; for a complex tensor, that of each part.
  Type type_of(const Json& argument);

  /// The first tensor in this graph over the same storage.
  const Json& origin_of(const Json& argument) const;
  void note_view(const Json& view, const Json& source);

  /// A whole or real number or a truth value, fixed or symbolic.
  Dim number(const Json& argument);
  /// The same as a 0-d value, if it was read or computed from the data.
  std::optional<Value> number_from_data(const Json& argument) const;
  /// Either of the two, as a value of int64, float64 or bool.
  Value number_as_value(const Json& argument);
  void define_number(const Json& argument, Value value);

  /// The name of the symbol, if the SymInt `size` is one that nothing has defined yet.
  std::optional<std::string> new_symbol(const Json& size) const;
  /// Whether a symbolic number's expression needs nothing from the data that is not a symbol already.
  bool is_settled(const Json& argument) const;
  /// The recorded type, after any new symbols in it have taken the sizes of `value`.
  Type adopt_sizes(const Json& argument, Value value);

  /// Refuses the calls on which `condition` is false.
  void require_on_call(const Dim& condition) const;
  Value random_state() const;

 private:
  Dim expression(const Json& symbolic);
  Dim symbol_named(const std::string& name);
  Symbol bounded(const std::string& name) const;
  const Json& definition_of(const Json& argument) const;

  GraphContext& context_;
  SymbolTable& symbols_;
  const Json& json_;
  Mode mode_;
  std::array<std::unordered_map<std::string, TensorRef>, 2> tensors_;
  std::unordered_map<std::string, Value> numbers_;
  std::unordered_map<std::string, const Json*> origins_;
  std::set<std::string> withheld_;
};

}  // namespace kiln
