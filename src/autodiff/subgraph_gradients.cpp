#include "autodiff/subgraph_gradients.h"

#include <algorithm>

#include "autodiff/backward.h"
#include "ir/subgraphs.h"

namespace kiln {

Graph with_gradient_rules(Graph graph) {
  const auto expands = [](const Node& node) { return info(node.op).expand != nullptr && !has_gradient_rule(node); };
  while (std::ranges::any_of(graph.nodes(), expands)) {
    graph = rewrite(graph, [&](const Rewriting& at) -> std::optional<Value> {
      return expands(at.node) ? std::optional(info(at.node.op).expand(at.operands, at.node.attributes)) : std::nullopt;
    });
  }
  return graph;
}

std::vector<Value> pull_back(std::span<const Value> results, std::span<const Value> incoming,
                             std::vector<Value> variables) {
  if (variables.empty()) return {};
  // A variable itself, so that results which depend on no other are no error.
  Value total = variables.emplace_back(scalar(variables[0].graph(), DType::Float64, 0.0));
  for (size_t i = 0; i < results.size(); ++i)
    total = total + cast(sum_to(results[i] * reshape(incoming[i], results[i].shape()), {}), DType::Float64);
  std::vector<Value> gradients;
  for (Value variable : variables) gradients.push_back(full_like(variable, 0));
  differentiate(total, variables, [&](size_t index, Value gradient) { gradients[index] = gradient; });
  gradients.pop_back();
  return gradients;
}

// Another branch on the same condition, each side of which computes its result again and differentiates it.
void cond_rule(const Backward& back) {
  std::vector<Value> operands;
  std::vector<size_t> wanted;
  for (size_t i = 1; i < back.input_count(); ++i) {
    operands.push_back(back.input(i));
    if (back.needs(i)) wanted.push_back(i);
  }
  operands.push_back(back.incoming());
  const auto backward_of = [&](std::string_view name) {
    Graph forward = *back.attributes().subgraph(name);
    forward.outputs = {forward.outputs.at(back.attributes().integer("of"))};
    Graph graph = start_subgraph(back.graph(), operands);
    const std::vector<Value> inputs = inputs_of(graph);
    std::vector<Value> variables;
    for (size_t i : wanted) variables.push_back(inputs[i - 1]);
    const std::vector<Value> result = inline_subgraph(with_gradient_rules(remove_dead_nodes(forward)), graph, inputs);
    std::vector<Value> gradients = pull_back(result, {&inputs.back(), 1}, variables);
    for (size_t i = 0; i < gradients.size(); ++i) gradients[i] = reshape(gradients[i], variables[i].shape());
    return finish_subgraph(graph, gradients, back.graph());
  };
  const Subgraph when_true = backward_of("then");
  const std::vector<Value> gradients = add_cond(back.input(0), operands, when_true, backward_of("else"));
  for (size_t i = 0; i < wanted.size(); ++i) back.contribute(wanted[i], gradients[i]);
}

void custom_gradient_rule(const Backward& back) {
  const Graph& backward = *back.attributes().subgraph("backward");
  std::vector<Value> given;
  for (size_t i = backward.outputs.size(); i + 1 < back.input_count(); ++i) given.push_back(back.input(i));
  given.push_back(back.incoming());
  const std::vector<Value> gradients = inline_subgraph(backward, back.graph(), given);
  for (size_t i = 0; i < gradients.size(); ++i) back.contribute(i, gradients[i]);
}

}  // namespace kiln
