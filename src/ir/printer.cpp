#include "ir/printer.h"

namespace kiln {
namespace {

std::string references(const std::vector<NodeId>& ids) {
  std::vector<std::string> parts;
  parts.reserve(ids.size());
  for (NodeId id : ids) parts.push_back(message("%{}", id));
  return join(parts, ", ");
}

std::string arguments_of(const Method& method, const Node& node) {
  if (node.op == Op::Input) return message("{:?}", method.input_names[node.attributes.integer("index")]);
  const std::string operands = references(node.operands);
  const std::string settings = to_text(node.attributes.without("shape").without("dtype"));  // the type shows these
  return operands + (operands.empty() || settings.empty() ? "" : "; ") + settings;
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
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    text += message("  %{}: {} = {}({})", id, node.type, node.op, arguments_of(method, node));
    text += node.origin->module.empty() ? "\n" : message("  # {:?}\n", node.origin->module);
  }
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
