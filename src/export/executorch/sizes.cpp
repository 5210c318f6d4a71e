#include "core/elements.h"
#include "export/executorch/translator.h"
#include "passes/passes.h"

namespace kiln::executorch {
namespace {

pte::Value number_in(const Tensor& tensor) {
  if (is_floating(tensor.dtype())) return elements_of<double>(tensor)[0];
  const int64_t whole = elements_of<int64_t>(tensor)[0];
  return tensor.dtype() == DType::Bool ? pte::Value(whole != 0) : pte::Value(whole);
}

}  // namespace

Slot Translator::number(std::string_view kernel, std::vector<Slot> arguments, DType dtype) {
  const Slot result = add(number_in(Tensor::zeros(dtype, {})));
  arguments.push_back(result);
  const bool is_aten = kernel.starts_with("aten::");
  add_step({.kind = Step::Kind::Kernel,
            .kernel = is_aten ? std::string(kernel) : message("executorch_prim::{}", kernel),
            .arguments = arguments,
            .results = {result}});
  return result;
}

Slot Translator::emit_extent(Slot input, int axis) {
  return number("aten::sym_size.int", {input, integer(axis)}, DType::Int64);
}

Slot Translator::size_as_tensor(Slot size) {
  const bool is_real = std::holds_alternative<double>(edge_.values[size]);
  return call("scalar_tensor.out", {size}, {is_real ? DType::Float64 : DType::Int64, {}});
}

Slot Translator::tensor_as_size(Slot tensor) {
  return number("aten::_local_scalar_dense", {tensor}, edge_.tensor(tensor)->dtype);
}

// The runtime has no assertion, but it does refuse an index that is out of range.
Slot Translator::require_zero(Slot index) {
  const Type one{DType::Int64, {1}};
  const Slot zero = emit_constant(Tensor::zeros(DType::Int64, {1}));
  return view(call("index_select.out", {zero, integer(0), view(index, one)}, one), {DType::Int64, {}});
}

Slot Translator::arithmetic(const Node& node, DType from, const std::vector<Slot>& operands) {
  const DType dtype = node.type.dtype;
  const auto applied = [&](std::string_view kernel) { return number(kernel, operands, dtype); };
  const auto negated = [&](Slot truth) { return number("sym_not.Scalar", {truth}, DType::Bool); };
  const auto real = [&](Slot whole) { return number("sym_float.Scalar", {whole}, DType::Float64); };
  switch (node.op) {
    case Op::Add: return applied("add.Scalar");
    case Op::Sub: return applied("sub.Scalar");
    case Op::Mul: return applied("mul.Scalar");
    case Op::Div: return applied(is_floating(dtype) ? "truediv.Scalar" : "floordiv.int");
    case Op::Equal: return applied("eq.Scalar");
    case Op::Less: return applied("lt.Scalar");
    case Op::LessEqual: return applied("le.Scalar");
    case Op::NotEqual: return negated(applied("eq.Scalar"));
    case Op::Not: return negated(operands[0]);
    case Op::Floor: return number("floordiv.Scalar", {operands[0], add(1.0)}, dtype);
    case Op::Round: return real(number("round.Scalar", operands, DType::Int64));
    case Op::CheckIndex: return require_zero(size_as_tensor(operands[0]));
    case Op::Cast:
      if (dtype == DType::Bool) return negated(number("eq.Scalar", {operands[0], integer(0)}, dtype));
      return is_floating(dtype) ? real(operands[0]) : applied("sym_int.Scalar");
    case Op::Maximum:
    case Op::Minimum:
      if (!is_floating(from)) return applied(node.op == Op::Maximum ? "sym_max.Scalar" : "sym_min.Scalar");
      [[fallthrough]];
    default: fail<UnsupportedError>("the runtime cannot work out a size with {} on {}", node.op, from);
  }
}

std::vector<Slot> Translator::emit_sizes(Graph graph, std::span<const Slot> inputs) {
  graph = remove_dead_nodes(simplify(fold_constants(graph)));
  std::vector<Slot> slots;
  for (const Node& node : graph.nodes()) {
    std::vector<Slot> operands;
    for (const NodeId id : node.operands) operands.push_back(slots[id]);
    switch (node.op) {
      case Op::Input: slots.push_back(inputs[node.attributes.integer("index")]); break;
      case Op::Constant: slots.push_back(add(number_in(node.attributes.tensor("value")))); break;
      case Op::Size: slots.push_back(size(node.attributes.dim("value"))); break;
      default: slots.push_back(arithmetic(node, graph[node.operands.at(0)].type.dtype, operands));
    }
  }
  std::vector<Slot> outputs;
  for (const NodeId id : graph.outputs) outputs.push_back(slots[id]);
  return outputs;
}

}  // namespace kiln::executorch
