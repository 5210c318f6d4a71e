#include "ir/rewrite.h"

#include "ir/control.h"

namespace kiln {
namespace {

std::vector<bool> needed_nodes(const Graph& graph) {
  std::vector<bool> needed(graph.size());
  for (NodeId id : graph.roots()) needed[id] = true;
  for (NodeId id : graph.inputs()) needed[id] = true;
  for (NodeId id = graph.size(); id-- > 0;) {
    if (must_run(graph[id])) needed[id] = true;
    if (!needed[id]) continue;
    for (NodeId operand : graph[id].operands) needed[operand] = true;
  }
  return needed;
}

}  // namespace

Graph rewrite(const Graph& graph, const RewriteRule& rule) {
  Graph result;
  result.symbols = graph.symbols;
  result.guards = graph.guards;
  const std::vector<bool> needed = needed_nodes(graph);
  std::vector<Value> moved(graph.size());
  std::vector<Value> operands;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (!needed[id]) continue;
    const Node& node = graph[id];
    operands.clear();
    for (NodeId operand : node.operands) operands.push_back(moved[operand]);
    result.origin = node.origin;
    const Rewriting step{result, id, node, operands};
    const std::optional<Value> replacement = node.op == Op::Input ? std::nullopt : rule(step);
    moved[id] = replacement ? *replacement : step.copy();
  }
  for (NodeId id : graph.outputs) result.outputs.push_back(moved[id].id());
  for (const auto& [name, id] : graph.state_writes) result.state_writes[name] = moved[id].id();
  for (const auto& [index, id] : graph.input_writes) result.input_writes[index] = moved[id].id();
  return result;
}

Graph remove_dead_nodes(const Graph& graph) {
  return rewrite(graph, [](const Rewriting&) { return std::nullopt; });
}

}  // namespace kiln
