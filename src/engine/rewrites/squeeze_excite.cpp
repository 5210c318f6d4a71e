#include <algorithm>

#include "engine/rewrites/rewrites.h"
#include "ir/builder.h"
#include "ir/quantized.h"
#include "ir/rewrite.h"
#include "ir/windows.h"
#include "reference/interpreter.h"

namespace kiln::engine {
namespace {

bool is_pointwise(const Node& node, const Shape& weights) {
  const Window window = window_of(node.attributes, weights.size() - 2);
  const auto all = [](const Sizes& sizes, int64_t value) {
    return std::ranges::count(sizes, value) == std::ssize(sizes);
  };
  return node.attributes.integer("groups") == 1 && product(std::span(weights).subspan(2)) == 1 &&
         all(window.stride, 1) && all(window.pad_before, 0) && all(window.pad_after, 0);
}

bool is_fixed(Value weights) {
  const auto is_constant = [&](NodeId id) { return weights.graph()[id].op == Op::Constant; };
  return is_constant(weights.id()) ||
         (weights.op() == Op::Dequantize && std::ranges::all_of(weights.node().operands, is_constant));
}

Tensor floats_of(Value weights) {
  std::vector<Tensor> operands;
  for (NodeId id : weights.node().operands) operands.push_back(weights.graph()[id].attributes.tensor("value"));
  return reference::evaluate(weights.op(), weights.attributes(), operands);
}

std::optional<Value> gate_weights(const Rewriting& at) {
  constexpr int64_t kMinPixelsPerOutput = 3;
  const Value gated = at.operands[0];
  const Value weights = at.operands[1];
  if (gated.op() != Op::Mul || gated.dtype() != DType::Float32 || !is_fixed(weights) ||
      !is_pointwise(at.node, weights.shape())) {
    return std::nullopt;
  }
  const int64_t outputs = weights.size(0).constant();
  const int64_t inputs = weights.size(1).constant();
  if (product(std::span(gated.shape()).subspan(2)).bounds().max < kMinPixelsPerOutput * outputs) return std::nullopt;
  Shape gate_shape(gated.rank(), 1);
  gate_shape[0] = gated.size(0);
  gate_shape[1] = inputs;
  for (size_t side = 0; side < 2; ++side) {
    const Value x = gated.operand(side);
    const Value gate = gated.operand(1 - side);
    if (x.shape() != gated.shape() || gate.shape() != gate_shape) continue;
    Shape column(gated.rank(), 1);
    column[0] = gated.size(0);
    column[gated.rank() - 2] = inputs;
    const Tensor by_inputs = Tensor::gather(DType::Float32, {inputs, outputs}, {1, inputs}, floats_of(weights).bytes());
    Sizes order = axis_range(0, gated.rank());
    std::rotate(order.begin() + 1, order.begin() + 2, order.end());
    return permute(at.graph.add(Op::MatMul, {permute(x, order), reshape(gate, column) * constant(at.graph, by_inputs)},
                                with_products({}, products_in(at.node.attributes))),
                   inverse_order(order));
  }
  return std::nullopt;
}

}  // namespace

Graph move_gates_into_weights(const Graph& graph) {
  const std::vector<int> uses = graph.use_counts();
  return rewrite(graph, [&](const Rewriting& at) {
    return at.node.op == Op::Conv && uses[at.node.operands[0]] == 1 ? gate_weights(at) : std::nullopt;
  });
}

}  // namespace kiln::engine
