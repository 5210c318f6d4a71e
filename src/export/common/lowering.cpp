#include "export/common/lowering.h"

#include <algorithm>

#include "passes/branches.h"
#include "passes/passes.h"
#include "passes/views.h"

namespace kiln::exporting {
namespace {

bool is_empty(const Type& type) { return std::ranges::count(type.shape, Dim(0)) > 0; }

// Runtimes disagree most about tensors with no elements, so they are kept out of every operator.
std::optional<Value> without_empty_tensors(const Rewriting& at) {
  const Node& node = at.node;
  if (has_trait(node.op, Trait::Leaf | Trait::Control)) return std::nullopt;
  if (is_empty(node.type) && is_static(node.type.shape)) {
    return constant(at.graph, Tensor::empty(node.type.dtype, evaluate(node.type.shape, {})));
  }
  if (is_empty(node.type) || std::ranges::none_of(at.operands, is_empty, &Value::type)) return std::nullopt;
  std::vector<Value> parts;
  std::ranges::remove_copy_if(at.operands, std::back_inserter(parts), is_empty, &Value::type);
  switch (node.op) {
    case Op::Concat: return concat(parts, node.attributes.integer("axis"));
    case Op::Pad: return broadcast(at.operands[1], node.type.shape);
    case Op::Solve:
    case Op::Determinant: return std::nullopt;  // their expansions know better
    case Op::UpdateSlice:
    case Op::Put:
    case Op::Scatter:
    case Op::ScatterReduce: return at.operands[0];
    default: return full(at.graph, node.type, node.op == Op::Prod ? 1 : 0);
  }
}

// What is left for the target is a check of one number, which must be zero.
Value checked_indices(const Rewriting& at) {
  const Value indices = at.operands[0];
  const Attributes& attributes = at.node.attributes;
  const Dim& size = attributes.dim("size");
  const bool wraps = attributes.flag("wraps");
  const Value outside = (indices < (wraps ? -size : Dim(0))) | (indices >= size);
  const Value count = reshape(sum(cast(flatten(outside), DType::Int32), {0}), {});
  const std::string& what = attributes.text("what");
  mark_legal(Op::CheckIndex, std::vector{cast(count > 0, DType::Int64)},
             {{"size", Dim(1)},
              {"what", attributes.flag("verbatim") ? what : message("The {} is out of range", what)},
              {"verbatim", flag(true)},
              {"kept", flag(true)}});
  return wraps ? where(indices < 0, indices + size, indices) : indices;
}

std::optional<Value> checked_division(const Rewriting& at) {
  const Value divisor = at.operands[1];
  if (is_floating(divisor.dtype()) || uniform_value(divisor).value_or(0) != 0) return std::nullopt;
  require_true(not_equal(divisor, 0), "An integer is divided by zero");
  return mark_legal(at.node.op, std::vector{at.operands[0], where(equal(divisor, 0), 1, divisor)});
}

std::optional<Value> for_every_target(const Rewriting& at) {
  if (const std::optional<Value> result = without_empty_tensors(at)) return result;
  const Op op = at.node.op;
  if (op == Op::Detach || op == Op::Overwrite) return at.operands.back();
  if (is_legal(at.node)) return std::nullopt;
  if (op == Op::MatMul && depends_on_data(at.graph, at.operands[0].size(-1))) return product_with_depth(at);
  if (op == Op::CheckIndex) return checked_indices(at);
  return op == Op::Div || op == Op::Rem ? checked_division(at) : std::nullopt;
}

Graph lower_loops(const Graph& graph, const RewriteRule& rule, Refusals& refusals) {
  std::map<Subgraph, Subgraph> lowered;  // the results of one loop must go on sharing its graphs
  return rewrite(graph, [&](const Rewriting& at) -> std::optional<Value> {
    if (at.node.op != Op::While) return std::nullopt;
    Attributes attributes = at.node.attributes;
    for (const char* name : {"test", "body"}) {
      const Subgraph& old = at.node.attributes.subgraph(name);
      if (!lowered.contains(old)) lowered[old] = std::make_shared<const Graph>(lower(*old, rule, refusals));
      attributes = attributes.with(name, lowered[old]);
    }
    return at.graph.add(Op::While, at.operands, attributes);
  });
}

// Its roots of unity are worked out in float64, which a target may lack, so they become constants before it sees them.
Graph expand_fourier(const Graph& graph) {
  if (std::ranges::count(graph.nodes(), Op::Fourier, &Node::op) == 0) return graph;
  return with_constants_folded(rewrite(graph, [](const Rewriting& at) -> std::optional<Value> {
    if (at.node.op != Op::Fourier) return std::nullopt;
    if (const std::optional<Value> result = without_empty_tensors(at)) return result;
    return info(Op::Fourier).expand(at.operands, at.node.attributes);
  }));
}

}  // namespace

Graph lower(Graph graph, const RewriteRule& rule, Refusals& refusals) {
  graph = expand_fourier(graph);
  bool changed = true;
  const auto step = [&](const Rewriting& at) -> std::optional<Value> {
    try {
      std::optional<Value> result = for_every_target(at);
      if (!result) result = rule(at);
      changed = changed || result;
      return result;
    } catch (const UnsupportedError& error) {
      refusals.add(at.node, error.what());
      return std::nullopt;
    }
  };
  while (std::exchange(changed, false)) graph = merge_duplicates(rewrite(graph, step));
  graph = lower_loops(merge_duplicates(simplify(graph)), rule, refusals);
  return rewrite_branches(graph, [&](const Graph& side) { return lower(side, rule, refusals); });
}

Graph with_constants_folded(const Graph& lowered) {
  return rewrite_branches(merge_duplicates(remove_dead_nodes(fold_constants(lowered))), with_constants_folded);
}

Value mark_legal(Op op, std::span<const Value> operands, const Attributes& attributes) {
  return operands[0].graph().add(op, operands, attributes.with("legal", flag(true)));
}

DType working_dtype(const Rewriting& at) {
  if (at.operands.empty()) return at.node.type.dtype;
  return at.operands[at.node.op == Op::Where ? 1 : 0].dtype();
}

DType widened_dtype(const Rewriting& at) {
  const Op op = at.node.op;
  const DType dtype = working_dtype(at);
  const bool copies = only_moves(op) || op == Op::Broadcast || op == Op::Where;
  if (has_trait(op, Trait::Leaf | Trait::Generator | Trait::MixedTypes) || copies) return dtype;
  if (dtype == DType::Bool && is_logic(op)) return dtype;
  return std::max(dtype, is_floating(dtype) ? DType::Float32 : DType::Int32);
}

Value computed_in(const Rewriting& at, DType dtype) {
  const Op op = at.node.op;
  const bool is_indexed = has_trait(op, Trait::Indexed);
  std::vector<Value> operands(at.operands.begin(), at.operands.end());
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!(op == Op::Where && i == 0) && !(is_indexed && i == 1)) operands[i] = cast(operands[i], dtype);
  }
  return cast(at.graph.add(op, operands, at.node.attributes), at.node.type.dtype);
}

bool only_moves(Op op) {
  return op == Op::Reshape || op == Op::Permute || op == Op::Slice || op == Op::UpdateSlice || op == Op::Concat ||
         op == Op::Flip || op == Op::Take || op == Op::Gather;
}

std::optional<Value> product_with_depth(const Rewriting& at) {
  if (at.operands[0].size(-1).bounds().min > 0) return std::nullopt;
  const auto deeper = [](Value x, int axis) {
    Shape after(x.rank(), 0);
    after[x.axis(axis)] = 1;
    return pad(x, Shape(x.rank(), 0), after, 0);
  };
  return matmul(deeper(at.operands[0], -1), deeper(at.operands[1], -2));
}

Shape broadcast_factor_shape(Value x, const Shape& result) {
  Shape shape = result.without_last(2);
  shape.insert(shape.end(), {x.size(-2), x.size(-1)});
  return shape;
}

std::vector<Value> operands_of(Value x) {
  std::vector<Value> operands;
  for (const NodeId id : x.node().operands) operands.emplace_back(x.graph(), id);
  return operands;
}

Value with_rank(Value x, size_t rank) {
  Shape shape = x.shape();
  shape.insert(shape.begin(), rank - shape.size(), 1);
  return reshape(x, shape);
}

bool is_constant_view(Value x) {
  for (; x.op() == Op::Reshape || x.op() == Op::Permute || x.op() == Op::Slice; x = x.operand(0)) {
    if (!symbols_of(x.node()).empty()) return false;
  }
  return x.op() == Op::Constant;
}

std::optional<Tensor> constant_contents(Value x) {
  return is_constant_view(x) ? std::optional(contents_of(x)) : std::nullopt;
}

}  // namespace kiln::exporting
