#include <algorithm>
#include <cmath>
#include "export/common/patterns.h"
#include "export/executorch/lowering.h"

namespace kiln::executorch {
namespace {

using exporting::is_guarded;

// Whether it can be infinite for ordinary operands, as the slope of a root at zero is. `is_count` is by node.
bool has_pole(Value x, const std::vector<bool>& is_count) {
  switch (x.op()) {
    case Op::Div: return !is_count[x.operand(1).id()] && !is_guarded(x.operand(1));
    case Op::Rsqrt: return !is_guarded(x.operand(0));
    case Op::Pow: return uniform_value(x.operand(1)).value_or(-1) < 0;
    case Op::Log:
    case Op::Log1p:
    case Op::Log2:
    case Op::Log10:
    case Op::Tan:
    case Op::Atanh: return true;
    default: return is_control(x.op());
  }
}

// For each node, whether it follows a pole, or with no layer between them a quotient or power that could overflow.
std::vector<bool> may_be_singular(Graph& graph) {
  std::vector<bool> is_count;
  std::vector<bool> follows_pole;
  std::vector<bool> singular;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const Op op = node.op;
    const bool is_real = is_floating(node.type.dtype);
    const std::span operands = std::span(node.operands).subspan(op == Op::MaxPoolGrad ? 1 : 0);
    const auto follows = [&](const std::vector<bool>& marks) {
      return std::ranges::any_of(operands, [&](NodeId operand) { return marks[operand]; });
    };
    const bool is_data = op == Op::Input || op == Op::State || op == Op::Random;
    is_count.push_back(!is_real || (!is_data && std::ranges::all_of(
                                                    node.operands, [&](NodeId operand) { return is_count[operand]; })));
    follows_pole.push_back(is_real && (has_pole({graph, id}, is_count) || follows(follows_pole)));
    const bool divides = op == Op::Div && graph[node.operands[1]].op != Op::Constant;
    const bool grows = divides || op == Op::Pow || op == Op::Rsqrt || op == Op::Exp;
    const bool is_layer = has_trait(op, Trait::Contraction);
    singular.push_back(follows_pole.back() || (is_real && !is_layer && (grows || follows(singular))));
  }
  return singular;
}

}  // namespace

Graph choose_by_multiplying(Graph& graph) {
  const std::vector<bool> singular = may_be_singular(graph);
  return rewrite(graph, [&](const Rewriting& at) -> std::optional<Value> {
    const Op op = at.node.op;
    if ((op != Op::MaxPoolGrad && op != Op::Where) || at.node.type.dtype != DType::Float32) return std::nullopt;
    if (singular[at.node.operands.back()]) return std::nullopt;
    if (op == Op::MaxPoolGrad) return has_taps(at) ? std::optional(maximum_gradient_by_taps(at)) : std::nullopt;
    const Value test = at.operands[0];
    if (test.op() != Op::LessEqual || uniform_value(at.operands[1]) != 0) return std::nullopt;
    const Value a = test.operand(0);
    const Value b = test.operand(1);
    const bool has_finite_bound = std::isfinite(uniform_value(a).value_or(uniform_value(b).value_or(HUGE_VAL)));
    if (a.dtype() != DType::Float32 || !has_finite_bound) return std::nullopt;
    return broadcast(at.operands[2] * above_zero(a - b), at.node.type.shape);
  });
}

}  // namespace kiln::executorch
