#include "ir/control.h"

#include <algorithm>

#include "ir/builder.h"
#include "ir/expansions.h"
#include "ir/shape_rules.h"

namespace kiln {
namespace {

using rules::expect;

void expect_inputs(const Graph& subgraph, std::span<const Type* const> operands) {
  expect(subgraph.inputs().size() == operands.size(), "a subgraph has the wrong number of inputs");
  for (size_t i = 0; i < operands.size(); ++i) {
    const Type& type = subgraph[subgraph.inputs()[i]].type;
    expect(type.dtype == operands[i]->dtype, "a subgraph takes {}", type);
    rules::expect_shape(operands[i]->shape, type.shape);
  }
}

const Type& output_type(const Graph& subgraph, int64_t index) {
  expect(index >= 0 && index < std::ssize(subgraph.outputs), "a subgraph has no result {}", index);
  return subgraph[subgraph.outputs[index]].type;
}

void expect_truth(const Type& type) { expect(type == Type{DType::Bool, {}}, "its condition is {}", type); }

// Both branches run. The one that is not `taken` must neither refuse the call nor pass a NaN to a gradient.
Value select_branch(std::span<const Value> operands, const Attributes& attributes, std::optional<Value> reached) {
  constexpr std::string_view kOnlyOnEngine =
      "needs Kiln's engine, ONNX or IREE. For an `if` on a size, export the module itself, once for each side.";
  require<UnsupportedError>(!attributes.has("finds"), "A branch whose sides give different shapes {}", kOnlyOnEngine);
  const auto result_of = [&](std::string_view branch, Value taken) {
    if (reached) taken = taken & *reached;
    std::vector<Value> inputs;
    for (Value x : operands.subspan(1))
      inputs.push_back(is_floating(x.dtype()) ? binary(Op::Overwrite, where(taken, x, 0), x) : x);
    const auto disarm = [&](const Rewriting& at) -> std::optional<Value> {
      const Op op = at.node.op;
      require<UnsupportedError>(op != Op::While, "A loop inside a branch {}", kOnlyOnEngine);
      if (op == Op::Cond) return select_branch(at.operands, at.node.attributes, taken);
      if (op == Op::CheckIndex) return at.graph.add(op, {where(taken, at.operands[0], 0)}, at.node.attributes);
      if ((op != Op::Div && op != Op::Rem) || is_floating(at.node.type.dtype)) return std::nullopt;
      return binary(op, at.operands[0], where(taken, at.operands[1], 1));
    };
    return inline_subgraph(*attributes.subgraph(branch), taken.graph(), inputs, disarm).at(attributes.integer("of"));
  };
  const Value when_true = result_of("then", operands[0]);
  return where(operands[0], when_true, result_of("else", ~operands[0]));
}

}  // namespace

Type rules::measure(const Signature& node) {
  expect(node[0] == Type{DType::Int64, {}}, "it needs one int64");
  node.attributes.dim("symbol");
  return node[0];
}

// The declared types of these two are held against the real results when they run.
Type rules::cond(const Signature& node) {
  expect_truth(node[0]);
  const Type result = declared(node);
  for (const char* branch : {"then", "else"}) {
    const Graph& subgraph = *node.attributes.subgraph(branch);
    expect_inputs(subgraph, node.operands.subspan(1));
    const Type& type = output_type(subgraph, node.attributes.integer("of"));
    expect(type.dtype == result.dtype && type.rank() == result.rank(), "a branch gives {}", type);
  }
  return result;
}

Type rules::loop(const Signature& node) {
  const Graph& body = *node.attributes.subgraph("body");
  const int64_t carried = node.attributes.integer("carried");
  expect_inputs(body, node.operands);
  expect_inputs(*node.attributes.subgraph("test"), node.operands);
  expect_truth(output_type(*node.attributes.subgraph("test"), 0));
  expect(carried >= 0 && carried <= std::ssize(node.operands), "it carries {} values", carried);
  for (int64_t i = 0; i < carried; ++i) {
    expect(output_type(body, i).dtype == node[i].dtype, "a carried value changes its dtype");
    expect_shape(output_type(body, i).shape, node[i].shape);
  }
  output_type(body, node.attributes.integer("of"));
  return declared(node);
}

Value expansions::cond(std::span<const Value> operands, const Attributes& attributes) {
  return select_branch(operands, attributes, std::nullopt);
}

bool are_siblings(const Node& a, const Node& b) {
  if (a.op != b.op || (a.op != Op::Cond && a.op != Op::While) || a.operands != b.operands) return false;
  const auto same = [&](std::string_view name) { return a.attributes.subgraph(name) == b.attributes.subgraph(name); };
  if (a.op == Op::Cond) return same("then") && same("else");
  return same("test") && same("body") && a.attributes.integer("carried") == b.attributes.integer("carried");
}

std::vector<int> symbols_of(const Node& node) {
  std::vector<int> symbols;
  for (const Dim& size : node.type.shape) size.list_symbols(symbols);
  for (const auto& [name, attribute] : node.attributes.entries()) {
    if (const auto* size = std::get_if<Dim>(&attribute)) size->list_symbols(symbols);
    if (const auto* shape = std::get_if<Shape>(&attribute)) {
      for (const Dim& size : *shape) size.list_symbols(symbols);
    }
  }
  return symbols;
}

bool depends_on_data(const Graph& graph, const Dim& size) {
  std::vector<int> symbols;
  size.list_symbols(symbols);
  return std::ranges::any_of(symbols, [&](int index) { return graph.symbols.at(index).from_data; });
}

Dim declare_data_symbol(Graph& graph, Symbol symbol) {
  while (std::ranges::count(graph.symbols, symbol.name, &Symbol::name) > 0) symbol.name += '_';
  symbol.from_data = true;
  graph.symbols.push_back(symbol);
  return Dim::symbol(static_cast<int>(graph.symbols.size()) - 1, symbol);
}

Dim measure(Value number, Symbol symbol) {
  Dim size = declare_data_symbol(number.graph(), std::move(symbol));
  number.graph().add(Op::Measure, {reshape(cast(number, DType::Int64), {})}, {{"symbol", size}});
  return size;
}

void require_true(Value truth, const std::string& complaint) {
  truth.graph().add(Op::CheckIndex, {cast(~cast(truth, DType::Bool), DType::Int64)},
                    {{"size", Dim(1)}, {"what", complaint}, {"verbatim", flag(true)}, {"kept", flag(true)}});
}

std::vector<Value> inline_subgraph(const Graph& subgraph, Graph& graph, std::span<const Value> inputs,
                                   const RewriteRule& rule) {
  const std::shared_ptr<const Origin> origin = graph.origin;
  std::vector<Value> moved;
  for (const Node& node : subgraph.nodes()) {
    if (node.op == Op::Input) {
      moved.push_back(inputs[node.attributes.integer("index")]);
      continue;
    }
    std::vector<Value> operands;
    for (NodeId operand : node.operands) operands.push_back(moved[operand]);
    graph.origin = node.origin;
    const Rewriting step{graph, static_cast<NodeId>(moved.size()), node, operands};
    const std::optional<Value> replacement = rule ? rule(step) : std::nullopt;
    moved.push_back(replacement ? *replacement : step.copy());
  }
  graph.origin = origin;
  std::vector<Value> outputs;
  for (NodeId id : subgraph.outputs) outputs.push_back(moved[id]);
  return outputs;
}

Graph start_subgraph(const Graph& outer, std::span<const Value> operands) {
  Graph subgraph;
  subgraph.symbols = outer.symbols;
  subgraph.origin = outer.origin;
  for (Value operand : operands) subgraph.add_input(operand.type());
  return subgraph;
}

std::vector<Value> inputs_of(Graph& graph) {
  std::vector<Value> inputs;
  for (NodeId id : graph.inputs()) inputs.emplace_back(graph, id);
  return inputs;
}

Subgraph finish_subgraph(Graph& subgraph, std::span<const Value> outputs, Graph& outer) {
  for (Value output : outputs) subgraph.outputs.push_back(output.id());
  outer.symbols = subgraph.symbols;
  return std::make_shared<const Graph>(remove_dead_nodes(subgraph));
}

std::vector<Value> add_loop(std::span<const Value> operands, int64_t carried, const Subgraph& test,
                            const Subgraph& body, const Dim& rounds) {
  std::vector<Value> results;
  for (int64_t of = 0; of < std::ssize(body->outputs); ++of) {
    Type type = of < carried ? operands[of].type() : output_type(*body, of);
    if (of >= carried) type.shape.insert(type.shape.begin(), rounds);
    results.push_back(operands[0].graph().add(Op::While, operands,
                                              {{"test", test},
                                               {"body", body},
                                               {"carried", carried},
                                               {"of", of},
                                               {"dtype", type.dtype},
                                               {"shape", type.shape}}));
  }
  return results;
}

std::vector<Value> repeat(const Dim& rounds, std::vector<Value> operands, int64_t carried, const LoopStep& step) {
  Graph& graph = operands.at(0).graph();
  operands.insert(operands.begin(), scalar(graph, DType::Int64, 0.0));
  Graph test = start_subgraph(graph, operands);
  const Subgraph goes_on = finish_subgraph(test, std::vector{inputs_of(test)[0] < rounds}, graph);
  Graph body = start_subgraph(graph, operands);
  const std::vector<Value> inputs = inputs_of(body);
  std::vector<Value> outputs = step(inputs[0], std::span(inputs).subspan(1));
  outputs.insert(outputs.begin(), inputs[0] + 1);
  std::vector<Value> results = add_loop(operands, carried + 1, goes_on, finish_subgraph(body, outputs, graph), rounds);
  results.erase(results.begin());
  return results;
}

}  // namespace kiln
