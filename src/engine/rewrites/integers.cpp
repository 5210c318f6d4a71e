#include "engine/rewrites/rewrites.h"
#include "ir/builder.h"
#include "ir/rewrite.h"

namespace kiln::engine {
namespace {

std::optional<Value> widen(const Rewriting& at) {
  const Op op = at.node.op;
  const bool only_compares = op == Op::MaxPool || op == Op::MaxPoolIndex || op == Op::ArgSort || op == Op::CumArgMax ||
                             op == Op::CumArgMin || op == Op::SearchSorted;
  if ((!only_compares && !has_trait(op, Trait::Scan)) || at.operands[0].dtype() >= DType::Int64) return std::nullopt;
  const DType dtype = only_compares && at.operands[0].dtype() <= DType::Int16 ? DType::Float32 : DType::Int64;
  std::vector<Value> operands;
  for (const Value& operand : at.operands) operands.push_back(convert(operand, dtype));
  return convert(at.graph.add(op, operands, at.node.attributes), at.node.type.dtype);
}

}  // namespace

Graph widen_narrow_integers(const Graph& graph) { return rewrite(graph, widen); }

}  // namespace kiln::engine
