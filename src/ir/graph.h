#pragma once

#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "ir/op.h"

namespace kiln {

/// A node's place in its graph, which also names its result.
using NodeId = int32_t;

constexpr int kMaxNodes = 1 << 22;

/// Where a node came from in the user's model.
struct Origin {
  std::string module;  // such as "layer1.0.conv1"; empty for the model itself
  std::string source;  // such as "model.py:12: x = self.conv1(x)"
};

/// "in module 'fc' at model.py:12: ...", or as much of that as is known.
std::string to_text(const Origin& origin);

struct Node {
  Op op;
  std::vector<NodeId> operands;
  Attributes attributes;
  Type type;
  std::shared_ptr<const Origin> origin;  // never null
};

class Graph;

/// A handle on a node's result. It is valid until its graph moves.
class Value {
 public:
  Value() = default;
  Value(Graph& graph, NodeId id) : graph_(&graph), id_(id) {}

  Graph& graph() const { return *graph_; }
  NodeId id() const { return id_; }
  const Node& node() const;
  Op op() const { return node().op; }
  Value operand(size_t index) const { return {*graph_, node().operands.at(index)}; }
  const Attributes& attributes() const { return node().attributes; }
  const Type& type() const { return node().type; }
  DType dtype() const { return type().dtype; }
  const Shape& shape() const { return type().shape; }
  int rank() const { return type().rank(); }
  /// `axis`, counted from the end when negative. Throws ShapeError if there is none.
  int axis(int64_t axis) const;
  const Dim& size(int64_t index) const { return shape()[axis(index)]; }

 private:
  Graph* graph_ = nullptr;
  NodeId id_ = -1;
};

/// Pure operators in SSA form, each after its operands. Nothing aliases: changes to state and to the caller's
/// inputs are values too, stored when the call ends. `add` checks every node, so a graph is always well typed.
class Graph {
 public:
  Value add(Op op, std::span<const Value> operands, Attributes attributes = {});
  Value add(Op op, std::initializer_list<Value> operands, Attributes attributes = {}) {
    return add(op, std::span(operands.begin(), operands.size()), std::move(attributes));
  }
  Value add_input(const Type& type);
  Value read_state(const std::string& name, const Type& type);

  /// Gives a constant other elements of the same type, or none.
  void replace_constant(NodeId id, Tensor value);

  NodeId size() const { return static_cast<NodeId>(nodes_.size()); }
  const Node& operator[](NodeId id) const { return nodes_[id]; }
  const std::deque<Node>& nodes() const { return nodes_; }
  const std::vector<NodeId>& inputs() const { return inputs_; }

  /// The outputs and the stored values: all that a call must compute.
  std::vector<NodeId> roots() const;
  /// How often each node is an operand or a root.
  std::vector<int> use_counts() const;

  std::vector<Symbol> symbols;
  /// Conditions on the symbols that must hold for the graph to mean what the model does.
  std::vector<Dim> guards;
  std::vector<NodeId> outputs;
  std::map<std::string, NodeId> state_writes;
  std::map<int, NodeId> input_writes;
  /// Given to the nodes added from now on.
  std::shared_ptr<const Origin> origin = std::make_shared<const Origin>();

 private:
  std::deque<Node> nodes_;
  std::vector<NodeId> inputs_;
};

inline const Node& Value::node() const { return (*graph_)[id_]; }

}  // namespace kiln
