// Softmax, and layer, RMS and group normalisation.
#include <algorithm>

#include "core/elements.h"
#include "engine/nodes.h"
#include "engine/plan/lowering.h"
#include "ir/builder.h"

namespace kiln::engine {
namespace {

// The first operand, and a gradient after it, are dense rows. The others have one number for each column.
void lower_along_rows(Lowering& lowering, NodeId id, const Node& node, int64_t axis, std::vector<int> rows) {
  const Sizes order = with_innermost(lowering.order_of(lowering.contiguous_along(node.operands[0], axis)), axis);
  std::vector<View> reads;
  reads.reserve(node.operands.size());
  for (int i = 0; i < std::ssize(node.operands); ++i)
    reads.push_back(lowering.dense(node.operands[i], std::ranges::count(rows, i) > 0 ? order : Sizes{0}));
  lowering.emit(id, reads, {lowering.allocate(node.type, order)}, OperatorStep{node.op, node.attributes},
                std::move(rows));
}

bool is_all(const Graph& graph, NodeId id, float number) {
  id = beneath_views(graph, id);
  return graph[id].op == Op::Constant && std::ranges::all_of(elements_of<float>(graph[id].attributes.tensor("value")),
                                                             [&](float x) { return x == number; });
}

// The second operand of `node`, if that is an `op` of `x` and a constant for each channel.
std::optional<std::vector<float>> per_channel_operand(const Graph& graph, const Node& node, Op op, NodeId x) {
  if (node.op != op || node.operands[0] != x || node.type != graph[x].type) return std::nullopt;
  const Node& other = graph[node.operands[1]];
  if (other.op != Op::Constant) return std::nullopt;
  const int64_t channels = node.type.shape[1].constant();
  const int axis = other.type.rank() - node.type.rank() + 1;
  const Dim count = product(other.type.shape);
  if (count != 1 && (count != channels || axis < 0 || other.type.shape[axis] != channels)) return std::nullopt;
  std::vector<float> numbers = elements_of<float>(other.attributes.tensor("value"));
  numbers.resize(channels, numbers[0]);
  return numbers;
}

// Group normalisation is a bare layer normalisation of [image, group, element], a reshape back to channels, and their
// weights and biases. One step does it all while a group is in cache.
bool lower_group_norm(Lowering& lowering, NodeId id, const Node& node) {
  constexpr double kMinPixels = 16;
  const Graph& graph = lowering.graph();
  const std::optional<NodeId> reshape = lowering.only_reader(id);
  if (node.type.rank() != 3 || !is_all(graph, node.operands[1], 1) || !is_all(graph, node.operands[2], 0) || !reshape ||
      graph[*reshape].op != Op::Reshape)
    return false;
  const Type& type = graph[*reshape].type;
  if (type.rank() < 3 || type.shape[0] != node.type.shape[0] || !type.shape[1].is_constant() || type.shape[1] == 0 ||
      !divide_exactly(type.shape[1], node.type.shape[1]) ||
      product(type.shape.without_first(2)).bounds().max < kMinPixels)
    return false;
  const int64_t channels = type.shape[1].constant();
  std::vector reads{lowering.dense(node.operands[0], {0, 1, 2})};
  std::vector fused{*reshape};
  for (const auto& [op, neutral] : {std::pair{Op::Mul, 1.0F}, {Op::Add, -0.0F}}) {
    const std::optional<NodeId> reader = lowering.only_reader(fused.back());
    const auto numbers = reader ? per_channel_operand(graph, graph[*reader], op, fused.back()) : std::nullopt;
    if (numbers) fused.push_back(*reader);
    reads.push_back(lowering.constant(
        tensor_of<float>(DType::Float32, {channels}, numbers.value_or(std::vector(channels, neutral)))));
  }
  const View result = lowering.allocate(type, row_major(type.rank()));
  lowering.emit(id, reads, {result}, OperatorStep{node.op, node.attributes.with("by_channel", flag(true))});
  for (NodeId member : fused) lowering.define(member, result);
  return true;
}

// Along an outer axis, vectors run across the inner ones, if those are long enough to fill them.
void lower_softmax(Lowering& lowering, NodeId id, const Node& node) {
  constexpr double kMinColumns = 8;
  const int64_t axis = node.attributes.integer("axis");
  const View x = lowering.view(node.operands[0]);
  const Sizes order = lowering.order_of(x);
  if (!is_dense(x, order) || x.strides[axis].bounds().max < kMinColumns)
    return lower_along_rows(lowering, id, node, axis, {0});
  lowering.emit(id, {x}, {lowering.allocate(node.type, order)}, OperatorStep{node.op, node.attributes}, {0});
}

}  // namespace

bool lower_normalization(Lowering& lowering, NodeId id) {
  const Node& node = lowering.graph()[id];
  if (!lowering.support().has_kernel(OperatorStep{node.op, node.attributes}, node.type.dtype)) return false;
  switch (node.op) {
    case Op::Softmax:
    case Op::LogSoftmax: lower_softmax(lowering, id, node); return true;
    case Op::LayerNorm:
      if (lower_group_norm(lowering, id, node)) return true;
      [[fallthrough]];
    case Op::RmsNorm: lower_along_rows(lowering, id, node, node.type.rank() - 1, {0}); return true;
    case Op::LayerNormGrad: lower_along_rows(lowering, id, node, node.type.rank() - 1, {0, 2}); return true;
    default: return false;
  }
}

}  // namespace kiln::engine
