// Fourier transforms, linear systems, products of small matrices, distances and box overlaps.
#include <algorithm>

#include "engine/plan/lowering.h"
#include "ir/builder.h"

namespace kiln::engine {
namespace {

Sizes column_major(size_t rank) { return with_innermost(row_major(rank), static_cast<int64_t>(rank) - 2); }

// The kernel sees the axes in the order of memory. Vectors run across the axes inside the transformed one, so if
// those are short it goes innermost.
void lower_fourier(Lowering& lowering, NodeId id, const Node& node) {
  constexpr double kLeastInner = 8;
  const int64_t axis = node.attributes.integer("axis");
  const View first = lowering.view(node.operands[0]);
  Sizes order = lowering.order_of(first);
  Dim inner = 1;
  for (auto at = order.rbegin(); *at != axis; ++at) inner = inner * first.shape[*at];
  if (inner.bounds().max < kLeastInner) order = with_innermost(order, axis);
  std::vector<View> reads;
  reads.reserve(node.operands.size());
  for (NodeId operand : node.operands) reads.push_back(permuted(lowering.dense(operand, order), order));
  const int64_t place = std::ranges::find(order, axis) - order.begin();
  for (int64_t& other : order) ++other;
  order.insert(order.begin(), 0);
  const View result = lowering.allocate(node.type, order);
  lowering.emit(id, reads, {permuted(result, order)}, OperatorStep{node.op, node.attributes.with("axis", place)});
  lowering.define(id, result);
}

// Whether both sides are stacks of matrices so small that a product's tiles would be mostly empty, or cost more to set
// up than to run.
bool is_small_product(const Graph& graph, const Node& node) {
  constexpr double kMostTerms = 1024;
  constexpr double kLeastMatrices = 16;
  const Node& a = graph[node.operands[0]];
  const Node& b = graph[node.operands[1]];
  if (is_part_of_a_layer(graph, a) || is_part_of_a_layer(graph, b)) return false;
  const Dim::Interval terms = (product(std::span(a.type.shape).last(2)) * b.type.shape.back()).bounds();
  return terms.min > 0 && terms.max <= kMostTerms &&
         product(b.type.shape.without_last(2)).bounds().max >= kLeastMatrices;
}

// Each matrix dense by rows or by columns, and stretched over the result's batch.
View small_matrices(Lowering& lowering, NodeId id, Shape shape) {
  View view = lowering.view(id);
  const View matrix{view.buffer, view.dtype, 0, view.shape.without_first(view.shape.size() - 2),
                    view.strides.without_first(view.shape.size() - 2)};
  if (!is_dense(matrix, {0, 1}) && !is_dense(matrix, {1, 0})) view = lowering.dense(id, row_major(view.shape.size()));
  std::ranges::copy(matrix.shape, shape.end() - 2);
  return broadcasted(view, shape);
}

}  // namespace

bool lower_linalg(Lowering& lowering, NodeId id) {
  const Graph& graph = lowering.graph();
  const Node& node = graph[id];
  const OperatorStep work{node.op, node.attributes};
  if (node.operands.empty() || !lowering.support().has_kernel(work, graph[node.operands[0]].type.dtype)) return false;
  const auto dense = [&](NodeId operand, Sizes (*order)(size_t)) {
    return lowering.dense(operand, order(graph[operand].type.shape.size()));
  };
  const auto emit = [&](std::vector<View> reads, Sizes (*order)(size_t) = row_major) {
    lowering.emit(id, std::move(reads), {lowering.allocate(node.type, order(node.type.shape.size()))}, work);
    return true;
  };
  const std::vector<NodeId>& operands = node.operands;
  switch (node.op) {
    case Op::Fourier: lower_fourier(lowering, id, node); return true;
    case Op::Solve: return emit({lowering.view(operands[0]), lowering.view(operands[1])});
    case Op::Cholesky: return emit({lowering.view(operands[0])});
    case Op::MatMul:
      return is_small_product(graph, node) && emit({small_matrices(lowering, operands[0], node.type.shape),
                                                    small_matrices(lowering, operands[1], node.type.shape)});
    case Op::Distances: return emit({dense(operands[0], row_major), dense(operands.back(), column_major)});
    case Op::DistancesGrad:
      return emit({dense(operands[0], column_major), dense(operands[1], row_major), dense(operands[2], column_major),
                   dense(operands[3], column_major)},
                  column_major);
    case Op::NonMaxSuppression: return emit({dense(operands[0], row_major)});
    default: return false;
  }
}

}  // namespace kiln::engine
