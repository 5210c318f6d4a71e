#include "passes/limit_sizes.h"

#include <algorithm>
#include <map>

#include "ir/dim_parser.h"

namespace kiln {
namespace {

bool is_open(const Symbol& symbol) { return symbol.max == kUnbounded && !symbol.from_data; }

// Nodes that shared a subgraph must still do so.
using Subgraphs = std::map<const Graph*, Subgraph>;

// An expression holds its symbols' bounds, so each is read again.
Graph limited(const Graph& graph, int64_t limit, Subgraphs& subgraphs) {
  Graph result;
  result.symbols = graph.symbols;
  for (Symbol& symbol : result.symbols) {
    if (is_open(symbol)) symbol.max = std::max(symbol.min, limit);
  }
  const auto read_again = [&](const Dim& size) {
    return size.is_constant() ? size : parse_dim(to_text(size), symbol_resolver(result.symbols));
  };
  std::ranges::transform(graph.guards, std::back_inserter(result.guards), read_again);
  for (const Node& node : graph.nodes()) {
    Attributes attributes;
    for (auto [name, value] : node.attributes.entries()) {
      if (auto* size = std::get_if<Dim>(&value)) *size = read_again(*size);
      if (auto* shape = std::get_if<Shape>(&value)) std::ranges::transform(*shape, shape->begin(), read_again);
      if (auto* body = std::get_if<Subgraph>(&value)) {
        Subgraph& made = subgraphs[body->get()];
        if (!made) made = std::make_shared<const Graph>(limited(**body, limit, subgraphs));
        *body = made;
      }
      attributes = attributes.with(name, value);
    }
    std::vector<Value> operands;
    for (const NodeId operand : node.operands) operands.emplace_back(result, operand);
    result.origin = node.origin;
    result.add(node.op, operands, attributes);
  }
  result.outputs = graph.outputs;
  result.state_writes = graph.state_writes;
  result.input_writes = graph.input_writes;
  return result;
}

}  // namespace

void limit_sizes(Module& module, int64_t limit) {
  for (Method& method : module.methods) {
    Subgraphs subgraphs;
    if (std::ranges::any_of(method.graph.symbols, is_open)) method.graph = limited(method.graph, limit, subgraphs);
  }
}

}  // namespace kiln
