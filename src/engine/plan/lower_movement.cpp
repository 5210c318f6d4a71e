// Operators that move or make elements of any dtype.

#include "engine/plan/lowering.h"
#include "ir/builder.h"

namespace kiln::engine {
namespace {

// Fills the borders one axis at a time, each over the part that the earlier axes left.
void lower_pad(Lowering& lowering, NodeId id, const Node& node) {
  const View x = lowering.view(node.operands[0]);
  const View filler = lowering.view(node.operands[1]);
  View inside = lowering.allocate(node.type, lowering.order_of(x));
  lowering.define(id, inside);
  for (int axis = 0; axis < node.type.rank(); ++axis) {
    const Dim& before = node.attributes.dims("before")[axis];
    for (const View& border : {sliced(inside, axis, 0, before),
                               sliced(inside, axis, before + x.shape[axis], node.attributes.dims("after")[axis])}) {
      if (border.shape[axis] != 0) lowering.emit_copy(broadcasted(filler, border.shape), border, id);
    }
    inside = sliced(inside, axis, before, x.shape[axis]);
  }
  lowering.emit_copy(x, inside, id);
}

void lower_flip(Lowering& lowering, NodeId id, const Node& node) {
  const View x = lowering.view(node.operands[0]);
  const int64_t axis = node.attributes.integer("axis");
  View backwards = x;
  backwards.offset = x.offset + (x.shape[axis] - 1) * x.strides[axis];
  backwards.strides[axis] = -x.strides[axis];
  const View result = lowering.allocate(node.type, lowering.order_of(x));
  lowering.emit_copy(backwards, result, id);
  lowering.define(id, result);
}

void lower_random(Lowering& lowering, NodeId id, const Node& node) {
  lowering.emit(id, {lowering.dense(node.operands[0], {0})},
                {lowering.allocate(node.type, row_major(node.type.rank()))}, OperatorStep{node.op, node.attributes});
}

}  // namespace

bool lower_movement(Lowering& lowering, NodeId id) {
  const Node& node = lowering.graph()[id];
  switch (node.op) {
    case Op::Concat: lowering.concatenations().lower(lowering, id); return true;
    case Op::Pad: lower_pad(lowering, id, node); return true;
    case Op::Flip: lower_flip(lowering, id, node); return true;
    case Op::Random:
      if (!lowering.support().has_kernel(OperatorStep{node.op, node.attributes}, node.type.dtype)) return false;
      lower_random(lowering, id, node);
      return true;
    default: return false;
  }
}

}  // namespace kiln::engine
