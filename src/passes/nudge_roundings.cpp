#include "ir/builder.h"
#include "ir/quantized.h"
#include "ir/rewrite.h"
#include "passes/integer_regions.h"

namespace kiln {
namespace {

// With one scale for each row or image, which is the coarsest that a runtime does.
Value rounded_as_it_runs(Value x, const Sizes& axes, double nudge) {
  const Value step = maximum(reduce(Op::Max, abs(x), axes), 1e-30) / 127.0;
  return unary(Op::Round, x / step + nudge) * step;
}

std::optional<Format> weights_format(Value weights) {
  while (weights.op() == Op::Permute || weights.op() == Op::Take) weights = weights.operand(0);
  return weights.op() == Op::Dequantize ? std::optional(format_in(weights.attributes())) : std::nullopt;
}

}  // namespace

Graph nudge_roundings(const Graph& graph, double nudge) {
  return rewrite(graph, [&](const Rewriting& at) -> std::optional<Value> {
    const Op op = at.node.op;
    std::vector<Value> operands(at.operands.begin(), at.operands.end());
    if (nudge != 0 && op == Op::Quantize && product(operands[1].shape()) == 1)
      operands[0] = operands[0] + cast(operands[1], DType::Float32) * nudge;
    const bool is_layer = (op == Op::MatMul || op == Op::Conv) && operands[0].op() != Op::Dequantize;
    if (const std::optional<Format> format = nudge != 0 && is_layer ? weights_format(operands[1]) : std::nullopt) {
      const Value x = operands[0];
      if (!info(*format).is_integer()) {
        operands[0] = convert(convert(x, info(*format).dtype), x.dtype());
      } else if (info(products_in(at.node.attributes)).is_integer()) {
        operands[0] = rounded_as_it_runs(x, axis_range(op == Op::Conv ? 1 : x.rank() - 1, x.rank()), nudge);
      }
    }
    return at.graph.add(op, operands, at.node.attributes.without("products"));
  });
}

}  // namespace kiln
