#include <algorithm>

#include "ir/builder.h"
#include "ir/control.h"
#include "passes/passes.h"
#include "passes/views.h"
#include "reference/interpreter.h"

namespace kiln {
namespace {

constexpr int64_t kMaxGrowth = int64_t{1} << 20;  // elements
// The reference interpreter does about 1e9 products a second; beyond this the engine had better do them.
constexpr double kMaxProducts = 2e8;

bool has_symbols(const Node& node) { return !symbols_of(node).empty(); }

int64_t elements_in(const Node& node) { return product(node.type.shape).constant(); }

bool is_too_costly(const Graph& graph, const Node& node) {
  const Op op = node.op;
  const bool multiplies = has_trait(op, Trait::Contraction) || op == Op::Attention;
  if (!multiplies) return false;
  const Node& first = graph[node.operands[0]];
  const Node& second = graph[node.operands[1]];
  const Dim depth = op == Op::MatMul ? first.type.shape.back() : product(second.type.shape);
  return static_cast<double>(elements_in(node)) * static_cast<double>(depth.constant()) > kMaxProducts;
}

// For each node, how many stored elements it derives from if it can be folded, else -1.
Sizes stored_sizes(const Graph& graph) {
  Sizes stored(graph.size(), -1);
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.op == Op::Input || node.op == Op::State || is_control(node.op) || has_symbols(node)) continue;
    if (node.op == Op::Quantize || node.op == Op::Dequantize) continue;  // folding would widen the weights
    if (node.op == Op::AllReduce) continue;                              // the other processes take part only in a call
    if (std::ranges::any_of(node.operands, [&](NodeId operand) { return stored[operand] < 0; })) continue;
    int64_t sources = 0;
    for (NodeId operand : node.operands) sources += stored[operand];
    if (info(node.op).kind == OpKind::View) {
      stored[id] = sources;
    } else if (node.op == Op::Constant || (elements_in(node) <= sources + kMaxGrowth && !is_too_costly(graph, node))) {
      stored[id] = elements_in(node);
    }
  }
  return stored;
}

}  // namespace

Graph fold_constants(const Graph& graph) {
  const Sizes stored = stored_sizes(graph);
  return rewrite(graph, [&](const Rewriting& at) -> std::optional<Value> {
    const bool free_reshape = at.node.op == Op::Reshape && at.operands[0].op() == Op::Constant;
    if (stored[at.id] < 0 || (info(at.node.op).kind == OpKind::View && !free_reshape)) return std::nullopt;
    std::vector<Tensor> operands;
    for (const Value& operand : at.operands) operands.push_back(contents_of(operand));
    try {
      return constant(at.graph, reference::evaluate(at.node.op, at.node.attributes, operands));
    } catch (const InputError& error) {
      fail<CaptureError>("{}, whatever the inputs, {}", error.what(), *at.node.origin);
    }
  });
}

}  // namespace kiln
