#include "export/common/emitter.h"

#include <algorithm>
#include <utility>

#include "export/common/channels_last.h"
#include "export/common/sizes.h"

namespace kiln::exporting {
namespace {

// Writing a node writes what it reads first, so no chain longer than this is left waiting.
constexpr int kMaxDepth = 200;

Graph graph_of_sizes(const Graph& outer) {
  Graph graph;
  graph.symbols = outer.symbols;
  return graph;
}

std::optional<int> lone_symbol(const Dim& size) {
  const std::optional<Dim::Affine> form = size.as_affine();
  return form && form->scale == 1 && form->offset == 0 ? std::optional(form->symbol) : std::nullopt;
}

}  // namespace

std::vector<Slot> Emitter::emit_sizes(Graph graph, std::span<const Slot> inputs) {
  return emit_subgraph(lower(std::move(graph), rule_, refusals_), inputs);
}

MethodResults Emitter::emit_method(const Method& method, std::span<const Slot> inputs) {
  symbols_.clear();
  Graph& graph = scopes_.emplace_back(Scope{method.graph, method.graph.use_counts()}).graph;
  bind_symbols(method, inputs);
  emit_shared_nodes(inputs);
  Graph guards = graph_of_sizes(graph);
  for (const Dim& guard : graph.guards) {
    require_true(not_equal(size_as_arithmetic(guards, guard), 0),
                 message("The model was captured on a path that needs {}", guard));
  }
  emit_sizes(std::move(guards), {});
  MethodResults results;
  for (const NodeId id : graph.outputs) results.outputs.push_back(slot({graph, id}));
  for (const auto& [index, id] : graph.input_writes) results.changed_inputs[index] = slot({graph, id});
  for (const auto& [name, id] : graph.state_writes) results.state[name] = slot({graph, id});
  scopes_.pop_back();
  return results;
}

std::vector<Slot> Emitter::emit_subgraph(Graph graph, std::span<const Slot> inputs) {
  std::vector<int> uses = graph.use_counts();
  Graph& own = scopes_.emplace_back(Scope{std::move(graph), std::move(uses)}).graph;
  emit_shared_nodes(inputs);
  std::vector<Slot> outputs;
  for (const NodeId id : own.outputs) outputs.push_back(slot({own, id}));
  scopes_.pop_back();
  return outputs;
}

void Emitter::emit_shared_nodes(std::span<const Slot> inputs) {
  Scope& scope = scopes_.back();
  for (size_t i = 0; i < inputs.size(); ++i) scope.slots[scope.graph.inputs()[i]] = inputs[i];
  std::vector<int> depths(scope.uses.size());
  for (NodeId id = 0; id < std::ssize(depths); ++id) {
    const Node& node = scope.graph[id];
    for (const NodeId operand : node.operands) depths[id] = std::max(depths[id], depths[operand] + 1);
    // Each layer that reads narrow weights writes them in its own form.
    const bool is_weights = node.op == Op::Dequantize && is_constant_view({scope.graph, node.operands[0]});
    const bool is_shared =
        scope.uses[id] > 1 && info(node.op).kind != OpKind::View && !node.operands.empty() && !is_weights;
    // A chain had better end at a rounding than within the layer before it.
    const int max_depth = node.op == Op::Quantize ? kMaxDepth / 2 : kMaxDepth;
    const bool is_deep = depths[id] >= max_depth && !is_inside_layer({scope.graph, id});
    if (!is_shared && !must_run(node) && !is_deep) continue;
    slot({scope.graph, id});
    depths[id] = 0;
  }
}

void Emitter::bind_symbols(const Method& method, std::span<const Slot> inputs) {
  std::vector<Slot> extents;
  Graph checks = graph_of_sizes(method.graph);
  for (size_t index = 0; index < inputs.size(); ++index) {
    const Shape& shape = method.graph[method.graph.inputs()[index]].type.shape;
    for (int axis = 0; axis < std::ssize(shape); ++axis) {
      if (shape[axis].is_constant()) continue;
      extents.push_back(emit_extent(inputs[index], axis));
      const Value extent = checks.add_input({DType::Int64, {}});
      const std::string place = message("Dimension {} of '{}'", axis, method.input_names[index]);
      const std::optional<Dim::Affine> form = shape[axis].as_affine();
      const bool defines = form && !symbols_.contains(form->symbol);
      if (!defines || form->scale != 1) {
        require_true(equal(extent, size_as_arithmetic(checks, shape[axis])),
                     message("{} must be {}", place, shape[axis]));
      }
      if (!defines) continue;
      Graph solution = graph_of_sizes(method.graph);
      solution.outputs = {((solution.add_input(extent.type()) - Dim(form->offset)) / Dim(form->scale)).id()};
      symbols_[form->symbol] = emit_sizes(std::move(solution), {&extents.back(), 1})[0];
      const Symbol& symbol = method.graph.symbols[form->symbol];
      const Value value = scalar(checks, DType::Int64, Dim::symbol(form->symbol, symbol));
      const std::string bound = message("{} is out of range: {} must be at", place, symbol.name);
      if (symbol.min > 0) require_true(value >= Dim(symbol.min), message("{} least {}", bound, symbol.min));
      if (symbol.max != kUnbounded) require_true(value <= Dim(symbol.max), message("{} most {}", bound, symbol.max));
    }
  }
  emit_sizes(std::move(checks), extents);
}

Slot Emitter::slot(Value x) {
  std::map<NodeId, Slot>& slots = scopes_.back().slots;
  if (const auto found = slots.find(x.id()); found != slots.end()) return found->second;
  const Node* reader = node_;
  if (!is_constant_view(x) || node_ == nullptr) node_ = &x.node();  // a weight is named after its layer
  x.graph().origin = node_->origin;
  try {
    slots[x.id()] = emit_any(x);
  } catch (const UnsupportedError& error) {
    refusals_.add(x.node(), error.what());
    slots[x.id()] = emit_constant(Tensor::zeros(DType::Float32, {}));  // so that the other refusals are found too
  }
  node_ = reader;
  return slots[x.id()];
}

Slot Emitter::emit_any(Value x) {
  if (const std::optional<Tensor> contents = constant_contents(x)) return emit_constant(*contents);
  if (x.op() == Op::Size) return size_as_tensor(size(x.attributes().dim("value")));
  if (x.op() == Op::While || x.op() == Op::Cond) return loop_result(x);
  if (x.op() != Op::Measure) return emit(x);
  const Slot number = slot(x.operand(0));
  symbols_[x.attributes().dim("symbol").as_affine().value().symbol] = tensor_as_size(number);
  return number;
}

Slot Emitter::loop_result(Value x) {
  auto& loops = scopes_.back().loops;
  const auto is_this_loop = [&](const auto& loop) { return are_siblings(x.graph()[loop.first], x.node()); };
  if (std::ranges::none_of(loops, is_this_loop)) {
    std::vector<Slot> results = emit_loop(x);
    loops.emplace_back(x.id(), std::move(results));
  }
  const Slot result = std::ranges::find_if(loops, is_this_loop)->second.at(x.attributes().integer("of"));
  for (const int64_t axis : x.attributes().has("finds") ? x.attributes().integers("finds") : Sizes())
    symbols_[lone_symbol(x.size(axis)).value()] = emit_extent(result, static_cast<int>(axis));
  return result;
}

std::vector<Slot> Emitter::operand_slots(Value x) {
  std::vector<Slot> slots;
  for (const Value operand : operands_of(x)) slots.push_back(slot(operand));
  return slots;
}

Slot Emitter::size(const Dim& size) {
  if (const std::optional<int> symbol = lone_symbol(size)) {
    require<UnsupportedError>(symbols_.contains(*symbol), "no input gives the size '{}'", size);
    return symbols_.at(*symbol);
  }
  Scope& scope = scopes_.back();
  const std::string key = to_text(size);
  if (!scope.sizes.contains(key)) {
    Graph graph = graph_of_sizes(scope.graph);
    graph.origin = scope.graph.origin;
    graph.outputs = {size_as_arithmetic(graph, size).id()};
    const Slot result = emit_sizes(std::move(graph), {})[0];
    scope.sizes[key] = result;
  }
  return scope.sizes[key];
}

bool Emitter::absorbs(Value x, Op op) const {
  const Scope& scope = scopes_.back();
  return x.op() == op && x.id() < std::ssize(scope.uses) && scope.uses[x.id()] == 1 && !scope.slots.contains(x.id());
}

std::optional<Value> Emitter::absorbed_mean(Value x) const {
  if (x.op() != Op::Div || !is_floating(x.dtype()) || !absorbs(x.operand(0), Op::Sum)) return std::nullopt;
  const Value total = x.operand(0);
  const Dim count = term_count(total);
  const Value divisor = x.operand(1);
  const bool is_count = count.is_constant()
                            ? uniform_value(divisor) == count.evaluate_real({})
                            : divisor.op() == Op::Cast && divisor.operand(0).op() == Op::Size &&
                                  divisor.operand(0).attributes().dim("value") == count && count.bounds().min > 0;
  return is_count && total.shape() == x.shape() ? std::optional(total) : std::nullopt;
}

}  // namespace kiln::exporting
