#include "ir/builder.h"
#include "ir/quantized.h"
#include "ir/rewrite.h"
#include "passes/integer_regions.h"

namespace kiln {
namespace {

// With one scale for all that lies from `axis` on.
Value rounded_from(Value x, int axis, double nudge) {
  const Value step = maximum(reduce(Op::Max, abs(x), axis_range(axis, x.rank())), 1e-30) / 127.0;
  return unary(Op::Round, x / step + nudge) * step;
}

Value rounded_in_groups(Value x, int64_t size, double nudge) {
  Shape shape = x.shape();
  shape.back() = shape.back().constant() / size;
  shape.emplace_back(size);
  return reshape(rounded_from(reshape(x, shape), x.rank(), nudge), x.shape());
}

std::optional<Format> weights_format(Value weights) {
  while (weights.op() == Op::Permute || weights.op() == Op::Take) weights = weights.operand(0);
  return weights.op() == Op::Dequantize ? std::optional(format_in(weights.attributes())) : std::nullopt;
}

}  // namespace

Graph nudge_roundings(const Graph& graph, double nudge, bool rounds_groups) {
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
        const int64_t group = rounds_groups && op == Op::MatMul ? info(*format).group_size : 0;
        operands[0] = group > 0 && x.size(-1).constant() % group == 0
                          ? rounded_in_groups(x, group, nudge)
                          : rounded_from(x, op == Op::Conv ? 1 : x.rank() - 1, nudge);
      }
    }
    return at.graph.add(op, operands, at.node.attributes.without("products"));
  });
}

}  // namespace kiln
