#include "export/common/loops.h"

#include <algorithm>

#include "ir/builder.h"
#include "ir/control.h"
#include "passes/branches.h"

namespace kiln::exporting {
namespace {

// The new loop carries the old values, then the stacks, and then the round's number.
std::vector<Value> unstacked_loop(const Rewriting& at, const std::optional<Dim>& rounds) {
  const int64_t carried = at.node.attributes.integer("carried");
  const Graph old_test = without_stacking(*at.node.attributes.subgraph("test"));
  const Graph old_body = without_stacking(*at.node.attributes.subgraph("body"));
  const int64_t results = rounds ? std::ssize(old_body.outputs) : carried;
  std::vector<Value> operands(at.operands.begin(), at.operands.begin() + carried);
  for (int64_t i = carried; i < results; ++i) {
    Type type = old_body[old_body.outputs[i]].type;
    type.shape.insert(type.shape.begin(), rounds.value_or(0));
    operands.push_back(full(at.graph, type, 0));
  }
  operands.push_back(scalar(at.graph, DType::Int64, 0.0));
  operands.insert(operands.end(), at.operands.begin() + carried, at.operands.end());
  const auto inlined = [&](const Graph& old, Graph& graph) {
    std::vector<Value> inputs = inputs_of(graph);
    inputs.erase(inputs.begin() + carried, inputs.begin() + results + 1);
    return inline_subgraph(old, graph, inputs);
  };
  Graph test = start_subgraph(at.graph, operands);
  const Subgraph goes_on = finish_subgraph(test, inlined(old_test, test), at.graph);
  Graph body = start_subgraph(at.graph, operands);
  const std::vector<Value> inputs = inputs_of(body);
  std::vector<Value> outputs = inlined(old_body, body);
  outputs.resize(results);
  for (int64_t i = carried; i < results; ++i) outputs[i] = put(inputs[i], inputs[results], outputs[i], 0, false);
  outputs.push_back(inputs[results] + 1);
  return add_loop(operands, results + 1, goes_on, finish_subgraph(body, outputs, at.graph));
}

}  // namespace

Graph without_stacking(const Graph& given) {
  const Graph graph = rewrite_branches(given, without_stacking);
  std::vector<std::pair<NodeId, std::vector<Value>>> loops;
  return rewrite(graph, [&](const Rewriting& at) -> std::optional<Value> {
    if (at.node.op != Op::While) return std::nullopt;
    const auto is_this_loop = [&](const auto& loop) { return are_siblings(graph[loop.first], at.node); };
    if (std::ranges::none_of(loops, is_this_loop)) {
      std::optional<Dim> rounds;
      for (const Node& node : graph.nodes()) {
        if (are_siblings(node, at.node) && node.attributes.integer("of") >= node.attributes.integer("carried")) {
          rounds = node.type.shape[0];
        }
      }
      loops.emplace_back(at.id, unstacked_loop(at, rounds));
    }
    return std::ranges::find_if(loops, is_this_loop)->second.at(at.node.attributes.integer("of"));
  });
}

}  // namespace kiln::exporting
