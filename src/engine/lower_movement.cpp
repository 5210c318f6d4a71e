// Operators that move elements of any dtype, and the way out for those that have no kernel.
#include <algorithm>
#include <cstring>

#include "core/random.h"
#include "engine/movement.h"
#include "ir/builder.h"
#include "reference/interpreter.h"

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
  const auto bind = [number = node.attributes.integer("stream")](const Site& site) {
    return Launch{"random", [number, count = site[1].size(), machine = site.machine()](const Frame& frame) {
                    const RandomStream stream(frame.at<int64_t>(0)[0], frame.at<int64_t>(0)[1], number);
                    machine.split(count, 4.0 * static_cast<double>(count), [&](Range range, int) {
                      for (int64_t i = range.begin; i < range.end; ++i) frame.at(1)[i] = stream.uniform(i);
                    });
                  }};
  };
  lowering.emit(id, {lowering.dense(node.operands[0], {0})},
                {lowering.allocate(node.type, axis_range(0, node.type.rank()))}, bind);
}

Launch bind_reference(const Node& node, const Site& site) {
  return {"reference", [op = node.op, attributes = node.attributes.bound(site.symbols),
                        arrays = std::vector(site.arrays.begin(), site.arrays.end() - 1)](const Frame& frame) {
            std::vector<Tensor> operands;
            operands.reserve(arrays.size());
            for (size_t i = 0; i < arrays.size(); ++i)
              operands.push_back(Tensor::borrow(arrays[i].dtype, arrays[i].shape, frame.arrays[i]));
            const Tensor result = reference::evaluate(op, attributes, operands);
            std::memcpy(frame.arrays[arrays.size()], result.bytes(), result.byte_size());
          }};
}

}  // namespace

std::optional<NodeId> only_reader(const Lowering& lowering, NodeId id) {
  constexpr NodeId kReach = 32;
  const Graph& graph = lowering.graph();
  for (NodeId next = id + 1; lowering.uses(id) == 1 && next < std::min(id + kReach, graph.size()); ++next) {
    if (std::ranges::count(graph[next].operands, id) > 0) return next;
  }
  return std::nullopt;
}

bool lower_movement(Lowering& lowering, NodeId id) {
  const Node& node = lowering.graph()[id];
  switch (node.op) {
    case Op::Concat: lowering.concatenations().lower(lowering, id); return true;
    case Op::Pad: lower_pad(lowering, id, node); return true;
    case Op::Flip: lower_flip(lowering, id, node); return true;
    case Op::Random: lower_random(lowering, id, node); return true;
    default: return lower_indexing(lowering, id) || lower_integers(lowering, id) || lower_lines(lowering, id);
  }
}

void lower_to_reference(Lowering& lowering, NodeId id) {
  const Node& node = lowering.graph()[id];
  std::vector<View> reads;
  reads.reserve(node.operands.size());
  for (NodeId operand : node.operands)
    reads.push_back(lowering.dense(operand, axis_range(0, lowering.graph()[operand].type.rank())));
  lowering.emit(id, reads, {lowering.allocate(node.type, axis_range(0, node.type.rank()))},
                [node](const Site& site) { return bind_reference(node, site); });
}

}  // namespace kiln::engine
