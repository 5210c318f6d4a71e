#include <cmath>

#include "ir/builder.h"
#include "ir/rewrite.h"
#include "passes/passes.h"

namespace kiln {
namespace {

std::optional<Value> join_permutes(const Rewriting& at) {
  const Value x = at.operands[0];
  if (x.op() != Op::Permute) return std::nullopt;
  Sizes order = at.node.attributes.integers("order");
  for (int64_t& axis : order) axis = x.attributes().integers("order")[axis];
  return permute(x.operand(0), order);
}

// Adding +0 turns -0 into +0, which a division shows. A sum of products starts from +0, and so is never -0.
bool is_neutral(const Rewriting& at, size_t kept, double neutral) {
  const std::optional<double> value = uniform_value(at.operands[1 - kept]);
  if (value != neutral) return false;
  return !is_floating(at.node.type.dtype) || std::signbit(*value) == std::signbit(neutral) ||
         has_trait(at.operands[kept].op(), Trait::Contraction);
}

std::optional<Value> drop_neutral_operand(const Rewriting& at, double neutral, bool commutes) {
  for (size_t kept = 0; kept < (commutes ? 2U : 1U); ++kept) {
    if (is_neutral(at, kept, neutral)) return broadcast(at.operands[kept], at.node.type.shape);
  }
  return std::nullopt;
}

std::optional<Value> simplify_node(const Rewriting& at) {
  switch (at.node.op) {
    case Op::Detach:
    case Op::CustomGradient:
    case Op::Overwrite: return at.operands.back();
    case Op::Reshape: {
      const Value x = at.operands[0];
      return reshape(x.op() == Op::Reshape ? x.operand(0) : x, at.node.type.shape);
    }
    case Op::Permute: return join_permutes(at);
    case Op::Add: return drop_neutral_operand(at, -0.0, true);
    case Op::Sub: return drop_neutral_operand(at, 0, false);
    case Op::Mul: return drop_neutral_operand(at, 1, true);
    case Op::Div:
    case Op::Pow: return drop_neutral_operand(at, 1, false);
    default: return std::nullopt;
  }
}

}  // namespace

Graph simplify(const Graph& graph) { return rewrite(graph, simplify_node); }

}  // namespace kiln
