#include "engine/rewrites/kv_cache.h"

#include <algorithm>
#include "engine/nodes.h"

namespace kiln::engine {
namespace {

// By the check on the positions that are written.
std::map<NodeId, std::string> filled_state(const Graph& graph) {
  std::map<NodeId, std::string> names;
  for (const Node& node : graph.nodes()) {
    if (node.op != Op::Put && node.op != Op::Scatter) continue;
    const NodeId check = beneath_views(graph, node.operands[1]);
    const Node& target = graph[beneath_views(graph, node.operands[0])];
    if (graph[check].op == Op::CheckIndex && target.op == Op::State) {
      const std::string& name = target.attributes.text("name");
      if (graph.state_writes.contains(name)) names.emplace(check, name);
    }
  }
  return names;
}

}  // namespace

bool updates_a_cache(const Graph& graph) {
  const auto is_partial = [&](const auto& write) { return is_update(graph[beneath_views(graph, write.second)].op); };
  return std::ranges::any_of(graph.state_writes, is_partial) || std::ranges::any_of(graph.input_writes, is_partial);
}

Graph with_checks_first(const Graph& graph) {
  std::vector<bool> is_early(graph.size());
  for (NodeId id = graph.size(); id-- > 0;) {
    if (can_refuse(graph[id]) || graph[id].op == Op::Input) is_early[id] = true;
    if (!is_early[id]) continue;
    for (NodeId operand : graph[id].operands) is_early[operand] = true;
  }
  const std::map<NodeId, std::string> filled = filled_state(graph);
  Graph result;
  result.symbols = graph.symbols;
  std::vector<Value> moved(graph.size());
  std::vector<Value> operands;
  for (const bool early : {true, false}) {
    for (NodeId id = 0; id < graph.size(); ++id) {
      if (is_early[id] != early) continue;
      const Node& node = graph[id];
      operands.clear();
      for (NodeId operand : node.operands) operands.push_back(moved[operand]);
      result.origin = node.origin;
      moved[id] = result.add(node.op, operands,
                             filled.contains(id) ? node.attributes.with("fills", filled.at(id)) : node.attributes);
    }
  }
  for (NodeId id : graph.outputs) result.outputs.push_back(moved[id].id());
  for (const auto& [name, id] : graph.state_writes) result.state_writes[name] = moved[id].id();
  for (const auto& [index, id] : graph.input_writes) result.input_writes[index] = moved[id].id();
  return result;
}

}  // namespace kiln::engine
