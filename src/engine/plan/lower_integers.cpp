// The arithmetic that makes positions and masks, and the checks on indices.
#include <algorithm>

#include "engine/plan/lowering.h"
#include "ir/builder.h"

namespace kiln::engine {
namespace {

// Along an axis that every operand is merely stretched over, so is the result.
void lower_loop(Lowering& lowering, NodeId id) {
  const Node& node = lowering.graph()[id];
  std::vector<View> reads;
  reads.reserve(node.operands.size());
  for (NodeId operand : node.operands) reads.push_back(broadcasted(lowering.view(operand), node.type.shape));
  Type type = node.type;
  for (int axis = 0; axis < type.rank(); ++axis) {
    const auto is_stretched = [&](const View& view) { return view.strides[axis] == 0; };
    if (type.shape[axis].bounds().min < 1 || !std::ranges::all_of(reads, is_stretched)) continue;
    type.shape[axis] = 1;
    for (View& view : reads) view.shape[axis] = 1;
  }
  const auto is_whole = [&](const View& view) { return std::ranges::count(view.strides, Dim(0)) == 0; };
  const auto leader = std::ranges::find_if(reads, is_whole);
  const Sizes order = leader == reads.end() ? row_major(type.rank()) : lowering.order_of(*leader);
  const View result = lowering.allocate(type, order);
  for (View& view : reads) view = permuted(view, order);
  lowering.emit(id, reads, {permuted(result, order)}, IntegerStep{{node.op, node.attributes}});
  lowering.define(id, broadcasted(result, node.type.shape));
}

}  // namespace

bool lower_integers(Lowering& lowering, NodeId id) {
  const Node& node = lowering.graph()[id];
  if (node.op == Op::Iota || node.op == Op::Size) {
    const OperatorStep work{node.op, node.attributes};
    if (!lowering.support().has_kernel(work, node.type.dtype)) return false;
    lowering.emit(id, {}, {lowering.allocate(node.type, row_major(node.type.rank()))}, work);
  } else if (!node.operands.empty() &&
             lowering.support().has_kernel(IntegerStep{{node.op, node.attributes}},
                                           lowering.graph()[node.operands.back()].type.dtype)) {
    lower_loop(lowering, id);
  } else {
    return false;
  }
  return true;
}

}  // namespace kiln::engine
