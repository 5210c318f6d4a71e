#include "passes/branches.h"

#include <algorithm>
#include <map>

#include "ir/control.h"
#include "passes/passes.h"
#include "passes/views.h"

namespace kiln {
namespace {

constexpr const char* kSides[] = {"then", "else"};

bool is_view_of_constant(Value x) { return beneath_views(x).op() == Op::Constant; }

Value copy_view_of_constant(Value x, Graph& graph) {
  std::vector<Value> views;
  for (; x.op() != Op::Constant; x = x.operand(0)) views.push_back(x);
  Value copy = graph.add(Op::Constant, {}, x.attributes());
  for (size_t i = views.size(); i-- > 0;) copy = graph.add(views[i].op(), {copy}, views[i].attributes());
  return copy;
}

Subgraph with_constants(const Graph& side, std::span<const Value> given) {
  Graph graph = start_subgraph(given[0].graph(), {});
  std::vector<Value> inputs;
  for (size_t i = 0; i < given.size(); ++i) {
    inputs.push_back(is_view_of_constant(given[i]) ? copy_view_of_constant(given[i], graph)
                                                   : graph.add_input(side[side.inputs()[i]].type));
  }
  for (Value output : inline_subgraph(side, graph, inputs)) graph.outputs.push_back(output.id());
  for (const auto pass : {simplify, merge_duplicates, fold_constants, fold_scales, fold_constants})
    graph = remove_dead_nodes(pass(graph));
  return std::make_shared<const Graph>(sink_constants_into_branches(graph));
}

}  // namespace

Graph sink_constants_into_branches(const Graph& graph) {
  // The results of one branch must go on sharing their subgraphs.
  std::map<std::pair<const Graph*, std::vector<NodeId>>, Subgraph> made;
  return remove_dead_nodes(rewrite(graph, [&](const Rewriting& at) -> std::optional<Value> {
    if (at.node.op != Op::Cond) return std::nullopt;
    const std::span<const Value> given = at.operands.subspan(1);
    if (std::ranges::none_of(given, is_view_of_constant)) return std::nullopt;
    Attributes attributes = at.node.attributes;
    for (const char* name : kSides) {
      const Graph& side = *at.node.attributes.subgraph(name);
      Subgraph& sunk = made[{&side, {at.node.operands.begin(), at.node.operands.end()}}];
      if (!sunk) sunk = with_constants(side, given);
      attributes = attributes.with(name, sunk);
    }
    std::vector operands{at.operands[0]};
    std::ranges::remove_copy_if(given, std::back_inserter(operands), is_view_of_constant);
    return at.graph.add(Op::Cond, operands, attributes);
  }));
}

std::vector<Subgraph> sides_of_branches(const Graph& graph) {
  std::vector<Subgraph> sides;
  for (const Node& node : graph.nodes()) {
    for (const char* name : kSides) {
      if (node.op == Op::Cond && std::ranges::count(sides, node.attributes.subgraph(name)) == 0)
        sides.push_back(node.attributes.subgraph(name));
    }
  }
  return sides;
}

Graph rewrite_branches(const Graph& graph, const std::function<Graph(const Graph&)>& pass) {
  const std::vector<Subgraph> sides = sides_of_branches(graph);
  if (sides.empty()) return graph;
  std::vector<Subgraph> made = sides;
  for (Subgraph& side : made) side = std::make_shared<const Graph>(pass(*side));
  return rewrite(graph, [&](const Rewriting& at) -> std::optional<Value> {
    if (at.node.op != Op::Cond) return std::nullopt;
    Attributes attributes = at.node.attributes;
    for (const char* name : kSides)
      attributes =
          attributes.with(name, made[std::ranges::find(sides, at.node.attributes.subgraph(name)) - sides.begin()]);
    return at.graph.add(Op::Cond, at.operands, attributes);
  });
}

Graph throughout_branches(const Graph& graph, const std::function<Graph(const Graph&)>& pass) {
  return rewrite_branches(pass(graph), [&](const Graph& side) { return throughout_branches(side, pass); });
}

}  // namespace kiln
