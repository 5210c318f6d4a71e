#include "ir/printer.h"

#include "ir/control.h"

namespace kiln {
namespace {

std::string references(const std::vector<NodeId>& ids) {
  std::vector<std::string> parts;
  parts.reserve(ids.size());
  for (NodeId id : ids) parts.push_back(message("%{}", id));
  return join(parts, ", ");
}

std::string arguments_of(const std::vector<std::string>& input_names, const Node& node) {
  if (node.op == Op::Input && !input_names.empty())
    return message("{:?}", input_names[node.attributes.integer("index")]);
  const std::string operands = references(node.operands);
  const std::string settings = to_text(node.attributes.without("shape").without("dtype"));  // the type shows these
  return operands + (operands.empty() || settings.empty() ? "" : "; ") + settings;
}

std::string nodes_of(const Graph& graph, const std::vector<std::string>& input_names, const std::string& indent) {
  std::string text;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    text += message("{}%{}: {} = {}({})", indent, id, node.type, node.op, arguments_of(input_names, node));
    text += node.origin->module.empty() ? "\n" : message("  # {:?}\n", node.origin->module);
    if (id > 0 && are_siblings(node, graph[id - 1])) continue;
    for (const auto& [name, attribute] : node.attributes.entries()) {
      const auto* subgraph = std::get_if<Subgraph>(&attribute);
      if (subgraph == nullptr) continue;
      text += message("{0}  {1}:\n{2}{0}    return {3}\n", indent, name, nodes_of(**subgraph, {}, indent + "    "),
                      references((*subgraph)->outputs));
    }
  }
  return text;
}

}  // namespace

std::string to_text(const Method& method) {
  const Graph& graph = method.graph;
  std::string text = message("method {:?} {{\n", method.name);
  for (const Symbol& symbol : graph.symbols) {
    text +=
        message("  size {} in {}..{}\n", symbol.name, symbol.min, symbol.max == kUnbounded ? "" : to_text(symbol.max));
  }
  for (const Dim& guard : graph.guards) text += message("  require {}\n", guard);
  text += nodes_of(graph, method.input_names, "  ");
  for (const auto& [name, id] : graph.state_writes) text += message("  store state {:?} = %{}\n", name, id);
  for (const auto& [index, id] : graph.input_writes) {
    text += message("  store input {:?} = %{}\n", method.input_names[index], id);
  }
  return text + message("  return {}\n}}\n", references(graph.outputs));
}

std::string to_text(const Module& module) {
  std::string text;
  for (const Method& method : module.methods) text += to_text(method);
  return text;
}

}  // namespace kiln
