// Maxima, their positions, running sums and sorts.
#include <algorithm>

#include "engine/movement.h"
#include "kernels/lines.h"

namespace kiln::engine {
namespace {

using kernels::LineOp;

std::optional<LineOp> line_op(const Node& node) {
  switch (node.op) {
    case Op::Sum: return node.type.dtype == DType::Bool ? std::nullopt : std::optional(LineOp::Sum);
    case Op::CumSum: return node.type.dtype == DType::Bool ? std::nullopt : std::optional(LineOp::CumSum);
    case Op::Max: return LineOp::Max;
    case Op::Min: return LineOp::Min;
    case Op::ArgMax: return LineOp::ArgMax;
    case Op::ArgMin: return LineOp::ArgMin;
    case Op::ArgSort: return node.attributes.flag("descending") ? LineOp::Descending : LineOp::Ascending;
    default: return std::nullopt;
  }
}

// Top-k reads only the start of a sort.
std::optional<Dim> wanted_of(const Lowering& lowering, NodeId id) {
  const Node& node = lowering.graph()[id];
  const std::optional<NodeId> reader = node.op == Op::ArgSort ? only_reader(lowering, id) : std::nullopt;
  if (!reader || lowering.graph()[*reader].op != Op::Slice) return std::nullopt;
  const Attributes& slice = lowering.graph()[*reader].attributes;
  const bool is_start =
      slice.integer("axis") == node.attributes.integer("axis") && slice.dim("start") == 0 && slice.integer("step") == 1;
  return is_start ? std::optional(slice.dim("size")) : std::nullopt;
}

// The lines run along the axes from `first` up to `end` of dense arrays in row-major order.
Launch bind_lines(LineOp op, int64_t first, int64_t end, const std::optional<Dim>& wanted, const Site& site) {
  const auto count = [begin = site[0].shape.begin()](int64_t from, int64_t to) {
    return element_count({begin + from, begin + to});
  };
  const int64_t length = count(first, end);
  const kernels::Lines lines(op,
                             {site[0].dtype, count(0, first), length, count(end, std::ssize(site[0].shape)),
                              wanted ? wanted->evaluate(site.symbols) : length},
                             site.machine());
  return {"lines", [lines](const Frame& frame) { lines.run(frame.arrays[0], frame.arrays[1], frame.scratch); },
          lines.scratch_bytes()};
}

}  // namespace

bool lower_lines(Lowering& lowering, NodeId id) {
  const Node& node = lowering.graph()[id];
  const std::optional<LineOp> op = line_op(node);
  if (!op || !kernels::Lines::takes(lowering.graph()[node.operands[0]].type.dtype)) return false;
  const Sizes axes = *op <= LineOp::Min ? node.attributes.integers("axes") : Sizes{node.attributes.integer("axis")};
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
                  [op = *op, first, end, wanted = wanted_of(lowering, id)](const Site& site) {
                    return bind_lines(op, first, end, wanted, site);
                  });
    lowering.define(id, result);
    x = result;
    end = first;
  }
  return true;
}

}  // namespace kiln::engine
