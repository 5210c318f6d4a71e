// Maxima, their positions, running sums and sorts.
#include <algorithm>

#include "engine/plan/lowering.h"

namespace kiln::engine {
namespace {

// Top-k reads only the start of a sort.
std::optional<Dim> wanted_of(const Lowering& lowering, NodeId id) {
  const Node& node = lowering.graph()[id];
  const std::optional<NodeId> reader = node.op == Op::ArgSort ? lowering.only_reader(id) : std::nullopt;
  if (!reader || lowering.graph()[*reader].op != Op::Slice) return std::nullopt;
  const Attributes& slice = lowering.graph()[*reader].attributes;
  const bool is_start =
      slice.integer("axis") == node.attributes.integer("axis") && slice.dim("start") == 0 && slice.integer("step") == 1;
  return is_start ? std::optional(slice.dim("size")) : std::nullopt;
}

}  // namespace

bool lower_reductions(Lowering& lowering, NodeId id) {
  const Node& node = lowering.graph()[id];
  const OperatorStep work{node.op, node.attributes};
  if (node.operands.size() != 1 ||
      !lowering.support().has_kernel(ReductionStep{work}, lowering.graph()[node.operands[0]].type.dtype)) {
    return false;
  }
  const Sizes axes =
      has_trait(node.op, Trait::Reduction) ? node.attributes.integers("axes") : Sizes{node.attributes.integer("axis")};
  const Sizes order = lowering.order_of(lowering.view(node.operands[0]));
  View x = lowering.dense(node.operands[0], order);
  lowering.define(id, x);
  // One step for each run of axes that are neighbours in memory.
  const auto is_along = [&](int64_t place) { return place >= 0 && std::ranges::count(axes, order[place]) > 0; };
  for (int64_t end = std::ssize(order); end > 0; --end) {
    if (!is_along(end - 1)) continue;
    Type type{node.type.dtype, x.shape};
    int64_t first = end;
    while (is_along(first - 1)) {
      const int64_t axis = order[--first];
      type.shape[axis] = node.type.shape[axis];
    }
    const View result = lowering.allocate(type, order);
    lowering.emit(id, {permuted(x, order)}, {permuted(result, order)},
                  ReductionStep{work, first, end, wanted_of(lowering, id)});
    lowering.define(id, result);
    x = result;
    end = first;
  }
  return true;
}

}  // namespace kiln::engine
