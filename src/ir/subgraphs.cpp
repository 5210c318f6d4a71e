#include "ir/subgraphs.h"

#include <algorithm>
#include <set>

#include "ir/builder.h"

namespace kiln {

Cone cone_of(const Graph& graph, std::span<const NodeId> roots, const std::function<bool(NodeId)>& is_inside) {
  std::set<NodeId> needed(roots.begin(), roots.end());
  for (auto at = needed.end(); at != needed.begin();) {
    if (is_inside(*--at)) needed.insert(graph[*at].operands.begin(), graph[*at].operands.end());
  }
  Cone cone{start_subgraph(graph, {}), {}};
  std::map<NodeId, Value> moved;
  for (NodeId id : needed) {
    const Node& node = graph[id];
    cone.graph.origin = node.origin;
    if (!is_inside(id)) {
      moved[id] = cone.graph.add_input(node.type);
      cone.sources.push_back(id);
      continue;
    }
    std::vector<Value> operands;
    for (NodeId operand : node.operands) operands.push_back(moved.at(operand));
    moved[id] = cone.graph.add(node.op, operands, node.attributes);
  }
  for (NodeId id : roots) cone.graph.outputs.push_back(moved.at(id).id());
  return cone;
}

std::vector<Value> add_cond(Value truth, std::vector<Value> operands, const Subgraph& when_true,
                            const Subgraph& when_false) {
  Graph& graph = truth.graph();
  operands.insert(operands.begin(), truth);
  std::vector<Value> values;
  for (size_t of = 0; of < when_true->outputs.size(); ++of) {
    Type type = (*when_true)[when_true->outputs[of]].type;
    const Shape& other = (*when_false)[when_false->outputs.at(of)].type.shape;
    Sizes finds;
    for (int axis = 0; axis < type.rank(); ++axis) {
      if (type.shape[axis] == other.at(axis)) continue;
      type.shape[axis] = declare_data_symbol(graph, {"chosen"});
      finds.push_back(axis);
    }
    Attributes attributes{{"then", when_true},
                          {"else", when_false},
                          {"of", static_cast<int64_t>(of)},
                          {"dtype", type.dtype},
                          {"shape", type.shape}};
    if (!finds.empty()) attributes = attributes.with("finds", finds);
    const auto may_refuse = [](const Node& node) { return node.attributes.flag("kept"); };
    if (!finds.empty() || (of == 0 && (std::ranges::any_of(when_true->nodes(), may_refuse) ||
                                       std::ranges::any_of(when_false->nodes(), may_refuse))))
      attributes = attributes.with("kept", flag(true));
    values.push_back(graph.add(Op::Cond, operands, attributes));
  }
  return values;
}

Value with_custom_gradient(Value value, Value incoming, std::vector<Value> inputs, std::span<const Value> gradients) {
  Graph& graph = value.graph();
  std::set<NodeId> dependent{incoming.id()};
  for (NodeId id = incoming.id() + 1; id < graph.size(); ++id) {
    if (std::ranges::none_of(graph[id].operands, [&](NodeId operand) { return dependent.contains(operand); })) continue;
    require<UnsupportedError>(!must_run(graph[id]), "its backward checks the gradient, or takes a size from it");
    dependent.insert(id);
  }
  std::vector<NodeId> roots;
  for (Value gradient : gradients) roots.push_back(gradient.id());
  const Cone cone = cone_of(graph, roots, [&](NodeId id) { return id != incoming.id() && dependent.contains(id); });
  const size_t count = inputs.size();
  for (NodeId id : cone.sources) {
    if (id != incoming.id()) inputs.emplace_back(graph, id);
  }
  inputs.push_back(value);
  Graph backward = start_subgraph(graph, std::span(inputs).subspan(count));
  std::vector<Value> given;
  auto next = backward.inputs().begin();
  for (NodeId id : cone.sources) given.emplace_back(backward, id == incoming.id() ? backward.inputs().back() : *next++);
  const std::vector<Value> results = inline_subgraph(cone.graph, backward, given);
  return graph.add(Op::CustomGradient, inputs, {{"backward", finish_subgraph(backward, results, graph)}});
}

Type rules::custom_gradient(const Signature& node) {
  const Graph& backward = *node.attributes.subgraph("backward");
  const size_t count = backward.outputs.size();
  expect(!backward.inputs().empty() && count + backward.inputs().size() == node.operands.size(),
         "its backward pass does not fit its operands");
  for (size_t i = count; i < node.operands.size(); ++i) {
    const Type& type = backward[backward.inputs()[i - count]].type;
    expect(type.dtype == node[i].dtype, "its backward pass takes {}", type);
    expect_shape(node[i].shape, type.shape);
  }
  return *node.operands.back();
}

Value expansions::custom_gradient(std::span<const Value> operands, const Attributes& /*attributes*/) {
  return operands.back();
}

}  // namespace kiln
