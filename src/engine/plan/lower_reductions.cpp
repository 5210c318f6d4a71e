// Reductions, scans, sorts and searches.
#include <algorithm>

#include "engine/plan/lowering.h"
#include "ir/builder.h"

namespace kiln::engine {
namespace {

Sizes axes_of(const Node& node) {
  return has_trait(node.op, Trait::Reduction) ? node.attributes.integers("axes")
                                              : Sizes{node.attributes.integer("axis")};
}

// The node's only reader, if that is an `op` along the same axis.
std::optional<NodeId> reader_along(const Lowering& lowering, NodeId id, std::initializer_list<Op> ops) {
  const std::optional<NodeId> reader = lowering.only_reader(id);
  const Graph& graph = lowering.graph();
  const bool fits = reader && std::ranges::count(ops, graph[*reader].op) > 0 &&
                    graph[*reader].attributes.integer("axis") == graph[id].attributes.integer("axis");
  return fits ? reader : std::nullopt;
}

// Does the work of node `id` on `source`, and defines `result` by it. There is one step for each run of axes that are
// neighbours in memory.
void lower_along(Lowering& lowering, NodeId id, NodeId source, NodeId result, ReductionStep work,
                 std::optional<NodeId> ranks = std::nullopt) {
  const Sizes axes = axes_of(lowering.graph()[id]);
  const Type& result_type = lowering.graph()[result].type;
  const Sizes order = lowering.order_of(lowering.view(source));
  View x = lowering.dense(source, order);
  const auto is_along = [&](int64_t place) { return place >= 0 && std::ranges::count(axes, order[place]) > 0; };
  for (work.end = std::ssize(order); work.end > 0; --work.end) {
    if (!is_along(work.end - 1)) continue;
    Type type{result_type.dtype, x.shape};
    for (work.first = work.end; is_along(work.first - 1); --work.first)
      type.shape[order[work.first - 1]] = result_type.shape[order[work.first - 1]];
    std::vector reads{permuted(x, order)};
    if (ranks) reads.push_back(permuted(lowering.dense(*ranks, order), order));
    x = lowering.allocate(type, order);
    const bool may_overwrite = has_trait(work.op, Trait::Scan);
    lowering.emit(id, reads, {permuted(x, order)}, work, may_overwrite ? std::vector{0} : std::vector<int>());
    work.end = work.first + 1;
  }
  lowering.define(result, x);
}

// Top-k and a median read only some of a sort: a slice of it, or one rank for each lane.
bool lower_partial_sort(Lowering& lowering, NodeId id, ReductionStep work) {
  const Graph& graph = lowering.graph();
  const std::optional<NodeId> reader = reader_along(lowering, id, {Op::Slice, Op::Gather});
  if (!reader) return false;
  const Node& node = graph[*reader];
  std::optional<NodeId> ranks;
  if (node.op == Op::Slice) {
    if (node.attributes.integer("step") != 1) return false;
    work.first_rank = node.attributes.dim("start");
  } else {
    Shape one_each = graph[id].type.shape;
    one_each[node.attributes.integer("axis")] = 1;
    ranks = node.operands[1];
    if (*ranks >= id || node.type.shape != one_each) return false;
  }
  lower_along(lowering, id, graph[id].operands[0], *reader, work, ranks);
  return true;
}

bool has_kernel(const Lowering& lowering, const Node& node) {
  return node.operands.size() == 1 && lowering.support().has_kernel(ReductionStep{{node.op, node.attributes}},
                                                                    lowering.graph()[node.operands[0]].type.dtype);
}

}  // namespace

bool fuse_into_reduction(Lowering& lowering, NodeId id) {
  const Graph& graph = lowering.graph();
  const Node& node = graph[id];
  std::optional<NodeId> reader;
  std::optional<NodeId> result;
  if (node.op == Op::Flip) {
    reader = reader_along(lowering, id, {Op::CumSum, Op::CumProd, Op::LogCumSumExp});
    if (reader) result = reader_along(lowering, *reader, {Op::Flip});
  } else if (node.op == Op::Cast && node.type.dtype == DType::Int64 &&
             !is_floating(graph[node.operands[0]].type.dtype)) {
    reader = lowering.only_reader(id);
    if (reader && graph[*reader].op == Op::Sum && !axes_of(graph[*reader]).empty()) result = reader;
  }
  if (!result || !has_kernel(lowering, graph[*reader])) return false;
  lower_along(lowering, *reader, node.operands[0], *result,
              {{graph[*reader].op, graph[*reader].attributes}, 0, 0, node.op == Op::Flip});
  return true;
}

bool lower_reductions(Lowering& lowering, NodeId id) {
  const Node& node = lowering.graph()[id];
  const OperatorStep work{node.op, node.attributes};
  if (node.op == Op::SearchSorted || node.op == Op::TruePositions) {
    if (!lowering.support().has_kernel(work, lowering.graph()[node.operands[0]].type.dtype)) return false;
    const Sizes order = row_major(node.type.rank());
    std::vector<View> reads;
    reads.reserve(node.operands.size());
    for (NodeId operand : node.operands) reads.push_back(lowering.dense(operand, order));
    lowering.emit(id, reads, {lowering.allocate(node.type, order)}, work);
    return true;
  }
  if (!has_kernel(lowering, node)) return false;
  if (node.op != Op::ArgSort || !lower_partial_sort(lowering, id, {work}))
    lower_along(lowering, id, node.operands[0], id, {work});
  return true;
}

}  // namespace kiln::engine
