#include "ir/graph.h"

#include "core/interrupt.h"

namespace kiln {

std::string to_text(const Origin& origin) {
  const std::string place = origin.module.empty() ? "in the model" : message("in module '{}'", origin.module);
  return origin.source.empty() ? place : place + " at " + origin.source;
}

int Value::axis(int64_t axis) const {
  require<ShapeError>(axis >= -rank() && axis < rank(), "{} has no axis {}", type(), axis);
  return static_cast<int>(axis < 0 ? axis + rank() : axis);
}

Value Graph::add(Op op, std::span<const Value> operands, Attributes attributes) {
  require<UnsupportedError>(size() < kMaxNodes, "The graph passes the limit of {} nodes.", kMaxNodes);
  stop_if_asked();
  std::vector<NodeId> ids;
  std::vector<const Type*> types;
  for (const Value& operand : operands) {
    require(&operand.graph() == this, "An operand of {} belongs to another graph.", op);
    ids.push_back(operand.id());
    types.push_back(&operand.type());
  }
  Type type = infer_type(op, types, attributes);
  if (op == Op::Input) {
    require<ShapeError>(attributes.integer("index") == std::ssize(inputs_), "inputs are out of order");
    inputs_.push_back(size());
  }
  nodes_.push_back({op, std::move(ids), std::move(attributes), std::move(type), origin});
  return {*this, size() - 1};
}

Value Graph::add_input(const Type& type) {
  return add(Op::Input, {}, {{"index", int64_t{std::ssize(inputs_)}}, {"dtype", type.dtype}, {"shape", type.shape}});
}

Value Graph::read_state(const std::string& name, const Type& type) {
  return add(Op::State, {}, {{"name", name}, {"dtype", type.dtype}, {"shape", type.shape}});
}

void Graph::replace_constant(NodeId id, Tensor value) {
  Node& node = nodes_.at(id);
  require(node.op == Op::Constant && node.type == Type{value.dtype(), to_shape(value.shape())},
          "Node {} is not a constant of that type.", id);
  node.attributes = {{"value", std::move(value)}};
}

std::vector<NodeId> Graph::roots() const {
  std::vector<NodeId> ids = outputs;
  for (const auto& [name, id] : state_writes) ids.push_back(id);
  for (const auto& [index, id] : input_writes) ids.push_back(id);
  return ids;
}

std::vector<int> Graph::use_counts() const {
  std::vector<int> counts(size());
  for (const Node& node : nodes_) {
    for (NodeId operand : node.operands) ++counts[operand];
  }
  for (NodeId root : roots()) ++counts[root];
  return counts;
}

}  // namespace kiln
