#include <algorithm>

#include "export/common/decompositions.h"

namespace kiln::exporting {

Value decompose_scan(const Rewriting& at) {
  const int64_t axis = at.node.attributes.integer("axis");
  const bool multiplies = at.node.op == Op::CumProd;
  Value x = at.operands[0];
  const Dim size = x.size(axis);
  const auto longest = static_cast<int64_t>(std::min(size.bounds().max, 0x1p32));
  for (int64_t distance = 1; distance < longest; distance *= 2) {
    Shape before(x.rank(), 0);
    before[axis] = min(size, distance);
    const Value earlier = slice(pad(x, before, Shape(x.rank(), 0), multiplies ? 1 : 0), axis, 0, size);
    x = multiplies ? earlier * x : earlier + x;
  }
  return x;
}

Value decompose_update_slice(const Rewriting& at) {
  const int64_t axis = at.node.attributes.integer("axis");
  const int64_t step = at.node.attributes.integer("step");
  const Dim& start = at.node.attributes.dim("start");
  const Value x = at.operands[0];
  const Value values = at.operands[1];
  if (step > 1) return put(x, iota(at.graph, values.size(axis)) * Dim(step) + start, values, axis, false);
  const Dim end = start + values.size(axis);
  std::vector<Value> parts{values};
  if (start != 0) parts.insert(parts.begin(), slice(x, axis, 0, start));
  if (end != x.size(axis)) parts.push_back(slice(x, axis, end, x.size(axis) - end));
  return reshape(concat(parts, axis), x.shape());
}

Value flat_indexing(const Rewriting& at) {
  const int64_t indexed = at.node.attributes.integer("axis");
  const Value x = at.operands[0];
  const Value indices = at.operands[1];
  const auto stride = [&](int64_t axis) { return product(std::span(x.shape()).subspan(axis + 1)); };
  Value offsets = indices * stride(indexed);
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axis == indexed || indices.size(axis) == 1) continue;
    offsets = offsets + spread(iota(at.graph, indices.size(axis)) * stride(axis), axis, x.rank());
  }
  if (at.node.op == Op::Gather) return take(flatten(x), offsets, 0);
  if (at.node.op == Op::ScatterReduce) {
    const std::vector operands{flatten(x), flatten(offsets), flatten(at.operands[2])};
    return reshape(at.graph.add(Op::ScatterReduce, operands, at.node.attributes.with("axis", int64_t{0})), x.shape());
  }
  return reshape(put(flatten(x), offsets, at.operands[2], 0, at.node.attributes.flag("accumulate")), x.shape());
}

Value on_other_axis(const Rewriting& at, int wanted) {
  const int rank = at.operands[0].rank();
  const int64_t axis = at.node.attributes.integer("axis");
  Sizes order = axis_range(0, rank);
  order.erase(order.begin() + axis);
  order.insert(order.begin() + wanted, axis);
  std::vector<Value> operands;
  for (const Value x : at.operands) operands.push_back(x.rank() == rank ? permute(x, order) : x);
  const Value result = at.graph.add(at.node.op, operands, at.node.attributes.with("axis", int64_t{wanted}));
  return permute(result, inverse_order(order));
}

}  // namespace kiln::exporting
