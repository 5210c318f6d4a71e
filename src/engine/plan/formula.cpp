#include "engine/plan/formula.h"

#include <algorithm>
#include <map>
#include <set>

#include "core/elements.h"

namespace kiln::engine {
namespace {

// What each operator on truth values is, as arithmetic on 0 and 1.
const std::map<Op, Op>& truth_operations() {
  static const std::map<Op, Op> operations = {
      {Op::And, Op::Mul},     {Op::Or, Op::Maximum},        {Op::Xor, Op::NotEqual}, {Op::Not, Op::Equal},
      {Op::Equal, Op::Equal}, {Op::NotEqual, Op::NotEqual}, {Op::Where, Op::Where}};
  return operations;
}

// Values are numbered by kind, so a reference is renumbered once the inputs and constants have all been counted.
class Translator {
 public:
  Translator(const Graph& graph, const std::vector<NodeId>& members, const std::vector<NodeId>& results)
      : graph_(graph), is_result_(results.begin(), results.end()) {
    for (NodeId id : results) ++readers_[id];
    for (NodeId id : members) {
      for (NodeId operand : graph[id].operands) ++readers_[operand];
    }
    for (NodeId id : members) values_[id] = compute(id);
    for (NodeId id : results) values_[id] = value_of(id);
    for (const auto& [op, adds, operands, dtype] : steps_) {
      result_.formula.instructions.push_back(
          {op, adds, {number(operands[0]), number(operands[1]), number(operands[2])}, dtype});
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
    const Formula& formula = result_.formula;
    return reference.index + (reference.kind > Kind::Input ? formula.inputs : 0) +
           (reference.kind > Kind::Constant ? static_cast<int>(formula.constants.size()) : 0);
  }

  Reference literal(double value) {
    result_.formula.constants.push_back(value);
    return {Kind::Constant, static_cast<int>(result_.formula.constants.size()) - 1};
  }

  Reference step(Op op, std::vector<Reference> operands, DType dtype = DType::Float32) {
    const bool adds = op == Op::Mul && operands.size() == 3;
    operands.resize(3, operands[0]);
    steps_.emplace_back(op, adds, std::move(operands), dtype);
    return {Kind::Result, static_cast<int>(steps_.size()) - 1};
  }

  Reference value_of(NodeId id) {
    const Node& node = graph_[id];
    if (const auto found = values_.find(id); found != values_.end()) {
      return found->second.kind == Kind::Product ? step(Op::Mul, operands_of(node)) : found->second;
    }
    if (node.op == Op::Constant && node.attributes.tensor("value").size() == 1) {
      return values_[id] = literal(elements_of<double>(node.attributes.tensor("value"))[0]);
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
      return step(Op::Mul, operands);
    }
    std::vector<Reference> operands = operands_of(node);
    if (node.op == Op::Cast && node.type.dtype == DType::Bool) return step(Op::NotEqual, {operands[0], literal(0)});
    // A store rounds by itself.
    if (node.op == Op::Cast && is_half(node.type.dtype) && readers_[id] > (is_result_.contains(id) ? 1 : 0))
      return step(Op::Cast, operands, node.type.dtype);
    if (node.op == Op::Cast || node.op == Op::Sum) {
      return operands[0].kind == Kind::Constant ? step(Op::Mul, {operands[0], literal(1)}) : operands[0];
    }
    if (node.op == Op::Not) operands.push_back(literal(0));
    if (node.op == Op::Clamp)
      operands.insert(operands.end(), {literal(node.attributes.real("min")), literal(node.attributes.real("max"))});
    const bool on_truths = graph_[node.operands.back()].type.dtype == DType::Bool;
    return step(on_truths ? truth_operations().at(node.op) : node.op, operands);
  }

  const Graph& graph_;
  std::set<NodeId> is_result_;
  std::map<NodeId, int> readers_;
  std::map<NodeId, Reference> values_;
  std::vector<std::tuple<Op, bool, std::vector<Reference>, DType>> steps_;
  Translation result_;
};

}  // namespace

bool fits_formula(const Graph& graph, const Node& node, const Support& support) {
  if (node.operands.empty()) return false;
  const DType from = graph[node.operands.back()].type.dtype;
  if (node.op == Op::Cast) return from >= DType::Float32 || from == DType::Bool || node.type.dtype >= DType::Float32;
  if (from == DType::Bool) return truth_operations().contains(node.op);
  return from >= DType::Float32 && (node.op == Op::Sum || support.has_instruction(node.op, from));
}

std::optional<DType> formula_dtype(const Graph& graph, const Node& node) {
  const DType widest = std::max(graph[node.operands.back()].type.dtype, node.type.dtype);
  return widest == DType::Bool ? std::nullopt : std::optional(std::max(widest, DType::Float32));
}

bool ends_formula(const Graph& graph, const Node& node) {
  const DType dtype = node.type.dtype;
  return node.op == Op::Sum ||
         (dtype != DType::Bool && formula_dtype(graph, node) != (is_half(dtype) ? DType::Float32 : dtype));
}

Translation translate(const Graph& graph, const std::vector<NodeId>& members, const std::vector<NodeId>& results) {
  return Translator(graph, members, results).take();
}

}  // namespace kiln::engine
