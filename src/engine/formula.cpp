#include "engine/formula.h"

#include <algorithm>
#include <map>

#include "core/elements.h"

namespace kiln::engine {
namespace {

using kernels::Arithmetic;

const std::map<Op, Arithmetic>& float_operations() {
  using A = Arithmetic;
  static const std::map<Op, Arithmetic> operations = {{Op::Add, A::Add},
                                                      {Op::Sub, A::Sub},
                                                      {Op::Mul, A::Mul},
                                                      {Op::Div, A::Div},
                                                      {Op::Maximum, A::Maximum},
                                                      {Op::Minimum, A::Minimum},
                                                      {Op::Clamp, A::Clamp},
                                                      {Op::Equal, A::Equal},
                                                      {Op::NotEqual, A::NotEqual},
                                                      {Op::Less, A::Less},
                                                      {Op::LessEqual, A::LessEqual},
                                                      {Op::Where, A::Where},
                                                      {Op::Neg, A::Neg},
                                                      {Op::Abs, A::Abs},
                                                      {Op::Sqrt, A::Sqrt},
                                                      {Op::Rsqrt, A::Rsqrt},
                                                      {Op::Exp, A::Exp},
                                                      {Op::Erf, A::Erf},
                                                      {Op::Tanh, A::Tanh},
                                                      {Op::Sigmoid, A::Sigmoid},
                                                      {Op::Silu, A::Silu},
                                                      {Op::Gelu, A::Gelu},
                                                      {Op::GeluTanh, A::GeluTanh},
                                                      {Op::HardSwish, A::HardSwish},
                                                      {Op::SiluGrad, A::SiluGrad},
                                                      {Op::GeluGrad, A::GeluGrad},
                                                      {Op::Log, A::Log},
                                                      {Op::Log1p, A::Log1p},
                                                      {Op::Log2, A::Log2},
                                                      {Op::Log10, A::Log10},
                                                      {Op::Sin, A::Sin},
                                                      {Op::Cos, A::Cos},
                                                      {Op::Pow, A::Pow},
                                                      {Op::Floor, A::Floor},
                                                      {Op::Round, A::Round},
                                                      {Op::Trunc, A::Trunc}};
  return operations;
}

const std::map<Op, Arithmetic>& truth_operations() {
  using A = Arithmetic;
  static const std::map<Op, Arithmetic> operations = {
      {Op::And, A::Mul},     {Op::Or, A::Maximum},        {Op::Xor, A::NotEqual}, {Op::Not, A::Equal},
      {Op::Equal, A::Equal}, {Op::NotEqual, A::NotEqual}, {Op::Where, A::Where}};
  return operations;
}

// Values are numbered by kind, so a reference is renumbered once the inputs and constants have all been counted.
class Translator {
 public:
  Translator(const Graph& graph, const std::vector<NodeId>& members, const std::vector<NodeId>& results)
      : graph_(graph) {
    for (NodeId id : results) ++readers_[id];
    for (NodeId id : members) {
      for (NodeId operand : graph[id].operands) ++readers_[operand];
    }
    for (NodeId id : members) values_[id] = compute(id);
    for (NodeId id : results) values_[id] = value_of(id);
    for (const auto& [operation, operands] : steps_) {
      result_.formula.instructions.push_back(
          {operation, {number(operands[0]), number(operands[1]), number(operands[2])}});
    }
    for (NodeId id : results) result_.formula.outputs.push_back({number(values_[id]), graph[id].op == Op::Sum});
  }

  Translation take() { return std::move(result_); }

 private:
  enum class Kind : uint8_t { Input, Constant, Result, Product };

  struct Reference {
    Kind kind;
    int index;
  };

  int number(Reference reference) const {
    const kernels::Formula& formula = result_.formula;
    return reference.index + (reference.kind > Kind::Input ? formula.inputs : 0) +
           (reference.kind > Kind::Constant ? static_cast<int>(formula.constants.size()) : 0);
  }

  Reference literal(double value) {
    result_.formula.constants.push_back(static_cast<float>(value));
    return {Kind::Constant, static_cast<int>(result_.formula.constants.size()) - 1};
  }

  Reference step(Arithmetic operation, std::vector<Reference> operands) {
    operands.resize(3, operands[0]);
    steps_.emplace_back(operation, std::move(operands));
    return {Kind::Result, static_cast<int>(steps_.size()) - 1};
  }

  Reference value_of(NodeId id) {
    const Node& node = graph_[id];
    if (const auto found = values_.find(id); found != values_.end()) {
      return found->second.kind == Kind::Product ? step(Arithmetic::Mul, operands_of(node)) : found->second;
    }
    if (node.op == Op::Constant && node.attributes.tensor("value").size() == 1) {
      return values_[id] = literal(elements_of<float>(node.attributes.tensor("value"))[0]);
    }
    result_.inputs.push_back(id);
    return values_[id] = {Kind::Input, result_.formula.inputs++};
  }

  std::vector<Reference> operands_of(const Node& node) {
    std::vector<Reference> operands;
    operands.reserve(3);
    for (NodeId operand : node.operands) operands.push_back(value_of(operand));
    return operands;
  }

  bool is_waiting_product(NodeId id) const { return values_.contains(id) && values_.at(id).kind == Kind::Product; }

  Reference compute(NodeId id) {
    const Node& node = graph_[id];
    // A product with one reader waits for it, in case the two make one multiply-add.
    if (node.op == Op::Mul && readers_[id] == 1) return {Kind::Product, 0};
    for (size_t side = 0; node.op == Op::Add && side < 2; ++side) {
      if (!is_waiting_product(node.operands[side])) continue;
      std::vector<Reference> operands = operands_of(graph_[node.operands[side]]);
      operands.push_back(value_of(node.operands[1 - side]));
      return step(Arithmetic::MulAdd, operands);
    }
    std::vector<Reference> operands = operands_of(node);
    if (node.op == Op::Cast && node.type.dtype == DType::Bool)
      return step(Arithmetic::NotEqual, {operands[0], literal(0)});
    if (node.op == Op::Cast || node.op == Op::Sum) {
      return operands[0].kind == Kind::Constant ? step(Arithmetic::Mul, {operands[0], literal(1)}) : operands[0];
    }
    if (node.op == Op::Not) operands.push_back(literal(0));
    if (node.op == Op::Clamp)
      operands.insert(operands.end(), {literal(node.attributes.real("min")), literal(node.attributes.real("max"))});
    const bool on_truths = graph_[node.operands.back()].type.dtype == DType::Bool;
    return step((on_truths ? truth_operations() : float_operations()).at(node.op), operands);
  }

  const Graph& graph_;
  std::map<NodeId, int> readers_;
  std::map<NodeId, Reference> values_;
  std::vector<std::pair<Arithmetic, std::vector<Reference>>> steps_;
  Translation result_;
};

}  // namespace

bool fits_formula(const Graph& graph, const Node& node) {
  if (node.operands.empty()) return false;
  const DType from = graph[node.operands.back()].type.dtype;
  if (node.op == Op::Cast) return from == DType::Float32 || from == DType::Bool || node.type.dtype == DType::Float32;
  if (from == DType::Bool) return truth_operations().contains(node.op);
  return from == DType::Float32 && (node.op == Op::Sum || float_operations().contains(node.op));
}

bool ends_formula(const Node& node) {
  return node.op == Op::Sum || (node.type.dtype != DType::Float32 && node.type.dtype != DType::Bool);
}

Translation translate(const Graph& graph, const std::vector<NodeId>& members, const std::vector<NodeId>& results) {
  return Translator(graph, members, results).take();
}

}  // namespace kiln::engine
