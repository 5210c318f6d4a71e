// Operators that work on whole rows or windows: softmax, layer normalisation, attention and pooling.
#include <algorithm>

#include "core/elements.h"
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
  while (info(graph[id].op).kind == OpKind::View) id = graph[id].operands[0];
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
  const View result = lowering.allocate(type, axis_range(0, type.rank()));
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

View mask_of(Lowering& lowering, const Node& node, NodeId mask) {
  Shape scores = lowering.graph()[node.operands[0]].type.shape;
  scores.back() = *(lowering.graph()[node.operands[1]].type.shape.end() - 2);
  View view = broadcasted(lowering.view(mask), scores);
  if (view.strides.back() == 0) return view;
  return broadcasted(lowering.contiguous_along(mask, lowering.graph()[mask].type.rank() - 1), scores);
}

void lower_attention(Lowering& lowering, NodeId id, const Node& node) {
  const bool masked = node.operands.size() == 4;
  std::vector reads{lowering.view(node.operands[0]), stored_view(lowering, node.operands[1]),
                    stored_view(lowering, node.operands[2])};
  if (masked) reads.push_back(mask_of(lowering, node, node.operands[3]));
  // In the query's order the heads usually lie side by side, so that joining them again is free.
  const Graph& graph = lowering.graph();
  const int rank = node.type.rank();
  Type type = node.type;
  type.shape.back() = reads[2].shape.back();
  std::vector writes{lowering.allocate(type, with_innermost(lowering.order_of(reads[0]), rank - 1))};
  // The same step gives the logarithms, if this node or the next asks for them.
  const NodeId sums = node.op == Op::Attention ? id + 1 : id;
  const bool gives_sums = sums < graph.size() && graph[sums].op == Op::AttentionLogSum &&
                          graph[sums].operands == node.operands &&
                          to_text(graph[sums].attributes) == to_text(node.attributes);
  if (gives_sums) writes.push_back(lowering.allocate(graph[sums].type, axis_range(0, rank)));
  lowering.emit(gives_sums ? sums : id, reads, writes,
                OperatorStep{gives_sums ? Op::AttentionLogSum : node.op, node.attributes});
  if (node.op == Op::Attention) lowering.define(id, writes[0]);
}

// One step gives all three gradients, and so also settles the nodes for the other two, which follow this one.
void lower_attention_gradient(Lowering& lowering, NodeId id, const Node& node) {
  const Graph& graph = lowering.graph();
  const bool masked = node.operands.size() == 5;
  std::vector<View> reads;
  std::vector<View> writes;
  for (size_t of = 0; of < 3; ++of) {
    reads.push_back(lowering.view(node.operands[of]));
    writes.push_back(lowering.allocate(graph[node.operands[of]].type,
                                       with_innermost(lowering.order_of(reads[of]), node.type.rank() - 1)));
  }
  if (masked) reads.push_back(mask_of(lowering, node, node.operands[3]));
  reads.push_back(lowering.view(node.operands.back()));
  lowering.emit(id, reads, writes, OperatorStep{node.op, node.attributes});
  const auto is_sibling = [&](const Node& other) {
    return other.op == node.op && other.operands == node.operands &&
           to_text(other.attributes.without("of")) == to_text(node.attributes.without("of"));
  };
  for (NodeId next = id; next < graph.size() && is_sibling(graph[next]); ++next)
    lowering.define(next, writes[graph[next].attributes.integer("of")]);
}

// Vectors run along the rows of each channel, where those lie ready and fill them better than the channels would.
bool pools_planes(Lowering& lowering, const Node& node) {
  constexpr double kMinChannels = 8;
  constexpr double kMinWidth = 24;
  const View x = lowering.view(node.operands[0]);
  if (x.dtype != DType::Float32 || node.op == Op::MaxPoolIndex || x.shape[1] == 1) return true;
  const double width = std::min(node.type.shape.back().bounds().max,
                                lowering.graph()[node.operands.back()].type.shape.back().bounds().max);
  return is_dense(x, axis_range(0, node.type.rank())) && (x.shape[1].bounds().max < kMinChannels || width >= kMinWidth);
}

void lower_pool(Lowering& lowering, NodeId id, const Node& node) {
  const bool is_planar = pools_planes(lowering, node);
  const Sizes order = is_planar ? axis_range(0, node.type.rank()) : channels_last(node.type.rank());
  std::vector<View> reads;
  reads.reserve(node.operands.size());
  for (NodeId operand : node.operands) reads.push_back(lowering.dense(operand, order));
  lowering.emit(id, reads, {lowering.allocate(node.type, order)},
                OperatorStep{node.op, node.attributes.with("planar", flag(is_planar))});
}

}  // namespace

bool lower_rows(Lowering& lowering, NodeId id) {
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
    case Op::AttentionLogSum:
    case Op::Attention: lower_attention(lowering, id, node); return true;
    case Op::AttentionGrad: lower_attention_gradient(lowering, id, node); return true;
    case Op::MaxPoolGrad:
    case Op::AvgPoolGrad:
    case Op::MaxPool:
    case Op::MaxPoolIndex:
    case Op::AvgPool: lower_pool(lowering, id, node); return true;
    default: return false;
  }
}

}  // namespace kiln::engine
