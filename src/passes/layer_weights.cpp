#include "passes/layer_weights.h"

#include "core/elements.h"

namespace kiln {

void LayerWeights::read(int64_t output, float* to) const {
  const int64_t step = is_transposed ? stored.shape().back() : 1;
  const int64_t first = output / step * step * depth() + output % step;
  read_elements(stored.dtype(), stored.bytes() + first * size_of(stored.dtype()), step, depth(), to);
  if (!scales.defined()) return;
  const float scale = scales.data<float>()[scales.size() == 1 ? 0 : output];
  for (int64_t i = 0, count = depth(); i < count; ++i) to[i] *= scale;
}

bool gains_from_narrow_weights(const Sizes& shape, int64_t groups) {
  // A shallower product gains nothing, and is often geometry that needs its precision, such as rotary angles.
  constexpr int64_t kMinDepth = 16;
  // The kernel for groups this narrow is in floats.
  constexpr int64_t kMaxFloatGroup = 16;
  const int64_t count = element_count(shape);
  return count > 0 && count / shape[0] >= kMinDepth && (groups == 1 || shape[1] > kMaxFloatGroup);
}

const Node* expert_choice(const Graph& graph, const Node& node) {
  if (node.op != Op::MatMul || node.type.dtype != DType::Float32 || node.type.rank() != 3) return nullptr;
  const Node* choice = &graph[node.operands[1]];
  if (choice->op == Op::Permute && choice->attributes.integers("order") == Sizes{0, 2, 1})
    choice = &graph[choice->operands[0]];
  const Shape& rows = graph[node.operands[0]].type.shape;
  const bool fits = choice->op == Op::Take && choice->type.rank() == 3 && choice->attributes.integer("axis") == 0 &&
                    rows.size() == 3 && rows[0] == choice->type.shape[0] && rows[1] == 1;
  return fits ? choice : nullptr;
}

std::optional<LayerWeights> layer_weights_of(const Graph& graph, const Node& node) {
  if (node.type.dtype != DType::Float32 || (node.op != Op::MatMul && node.op != Op::Conv && node.op != Op::Take))
    return std::nullopt;
  if (node.attributes.flag("exact")) return std::nullopt;
  const Node* source = &graph[node.operands[node.op == Op::Take ? 0 : 1]];
  const Node* choice = expert_choice(graph, node);
  const bool is_turned = node.op == Op::MatMul && source->op == Op::Permute &&
                         (choice != nullptr || source->attributes.integers("order") == Sizes{1, 0});
  if (is_turned || choice != nullptr) source = &graph[(choice != nullptr ? choice : source)->operands[0]];
  LayerWeights weights{.is_transposed = node.op == Op::MatMul && !is_turned,
                       .groups = node.op == Op::Conv ? node.attributes.integer("groups") : 1,
                       .is_stack = choice != nullptr};
  if (source->op == Op::Dequantize && source->operands.size() <= 2 && is_half(graph[source->operands[0]].type.dtype)) {
    if (source->operands.size() == 2) {
      const Node& scales = graph[source->operands[1]];
      const size_t axis = weights.is_transposed ? 1 : 0;
      if (scales.op != Op::Constant || scales.type.dtype != DType::Float32 || weights.is_stack) return std::nullopt;
      weights.scales = scales.attributes.tensor("value");
      const int64_t count = weights.scales.size();
      if (count != 1 && (weights.scales.shape()[axis] != count || source->type.shape[axis] != count))
        return std::nullopt;
    }
    source = &graph[source->operands[0]];
  }
  if (source->op != Op::Constant || (node.op != Op::Conv && source->type.rank() != 2 && !weights.is_stack))
    return std::nullopt;
  if (node.op == Op::Take && node.attributes.integer("axis") != 0) return std::nullopt;
  weights.stored = source->attributes.tensor("value");
  const bool gains =
      weights.stored.size() > 0 &&
      gains_from_narrow_weights(weights.is_stack ? Sizes{weights.outputs(), weights.inputs()} : weights.shape(),
                                weights.groups);
  return gains ? std::optional(weights) : std::nullopt;
}

}  // namespace kiln
