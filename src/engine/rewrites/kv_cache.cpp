#include "engine/rewrites/kv_cache.h"

#include <algorithm>

#include "ir/builder.h"
#include "ir/rewrite.h"

namespace kiln::engine {
namespace {

bool can_refuse(const Node& node) {
  return node.op == Op::CheckIndex || ((node.op == Op::Div || node.op == Op::Rem) && !is_floating(node.type.dtype));
}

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

// [..., groups, repeats, keys, depth], if `x` is that with its heads joined.
std::optional<Value> repeated_heads(Value x) {
  if (x.op() != Op::Reshape || x.rank() < 3 || x.operand(0).op() != Op::Broadcast) return std::nullopt;
  Shape joined = x.operand(0).shape();
  if (std::ssize(joined) != x.rank() + 1) return std::nullopt;
  *(joined.end() - 4) = *(joined.end() - 4) * *(joined.end() - 3);
  joined.erase(joined.end() - 3);
  return joined == x.shape() ? std::optional(x.operand(0)) : std::nullopt;
}

Value with_groups(Value x, Value like) {
  if (x.rank() < 3) return x;
  if (x.size(-3) == 1) return unsqueeze(x, -3);
  Shape shape = x.shape();
  *(shape.end() - 3) = like.size(-3);
  shape.insert(shape.end() - 3, like.size(-4));
  return reshape(x, shape);
}

}  // namespace

NodeId beneath_views(const Graph& graph, NodeId id) {
  while (info(graph[id].op).kind == OpKind::View) id = graph[id].operands[0];
  return id;
}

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

Graph share_grouped_heads(const Graph& graph) {
  return rewrite(graph, [](const Rewriting& at) -> std::optional<Value> {
    if (at.node.op != Op::Attention) return std::nullopt;
    const std::optional<Value> key = repeated_heads(at.operands[1]);
    const std::optional<Value> value = repeated_heads(at.operands[2]);
    if (!key || !value || key->size(-3) != value->size(-3)) return std::nullopt;
    std::vector operands{with_groups(at.operands[0], *key), *key, *value};
    if (at.operands.size() == 4) operands.push_back(with_groups(at.operands[3], *key));
    return reshape(at.graph.add(Op::Attention, operands, at.node.attributes), at.node.type.shape);
  });
}

}  // namespace kiln::engine
