// Operators that move elements of any dtype, and the way out for those that have no kernel.
#include <cstring>

#include "core/random.h"
#include "engine/lowering.h"
#include "ir/builder.h"
#include "kernels/copy.h"
#include "reference/interpreter.h"

namespace kiln::engine {
namespace {

kernels::Copy copy_between(const Array& from, const Sizes& to_strides, const Site& site) {
  return {size_of(from.dtype), from.shape, from.strides, to_strides, site.machine()};
}

void lower_concat(Lowering& lowering, NodeId id, const Node& node) {
  const int64_t axis = node.attributes.integer("axis");
  std::vector<View> parts;
  parts.reserve(node.operands.size());
  for (NodeId operand : node.operands) parts.push_back(lowering.view(operand));
  const View& longest =
      *std::ranges::max_element(parts, {}, [&](const View& part) { return part.shape[axis].bounds().max; });
  const View result = lowering.allocate(node.type, lowering.order_of(longest));
  Dim start = 0;
  for (const View& part : parts) {
    lowering.emit_copy(part, sliced(result, axis, start, part.shape[axis]), id);
    start = start + part.shape[axis];
  }
  lowering.define(id, result);
}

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

void lower_update_slice(Lowering& lowering, NodeId id, const Node& node) {
  const View x = lowering.view(node.operands[0]);
  const View values = lowering.view(node.operands[1]);

  const auto bind = [attributes = node.attributes](const Site& site) {
    const int64_t axis = attributes.integer("axis");
    Sizes strides = site[2].strides;
    const int64_t start = attributes.dim("start").evaluate(site.symbols) * strides[axis] * size_of(site[2].dtype);
    strides[axis] *= attributes.integer("step");
    return Launch{"copy", [whole = copy_between(site[0], site[2].strides, site),
                           part = copy_between(site[1], strides, site), start](const Frame& frame) {
                    if (frame.arrays[0] != frame.arrays[2]) whole.run(frame.arrays[0], frame.arrays[2]);
                    part.run(frame.arrays[1], frame.at<std::byte>(2) + start);
                  }};
  };
  lowering.emit(id, {x, values}, {lowering.allocate(node.type, lowering.order_of(is_uniform(x) ? values : x))}, bind,
                {0});
}

// An imported graph has checked them already, but a file may hold any graph.
const int64_t* checked_indices(const Frame& frame, int64_t count, int64_t size) {
  const auto* indices = frame.at<const int64_t>(1);
  const auto in_range = [&](int64_t index) { return index >= 0 && index < size; };
  require<InputError>(std::all_of(indices, indices + count, in_range), "An index is out of range");
  return indices;
}

Launch bind_take(int64_t axis, const Site& site) {
  const int64_t width = size_of(site[0].dtype);
  const int64_t size = site[0].shape[axis];
  const int64_t count = site[1].size();
  const int64_t inner = site[2].strides[axis];
  const int64_t slices = site[2].size() / inner;
  return {"take_slices", [=, machine = site.machine()](const Frame& frame) {
            const int64_t* indices = checked_indices(frame, count, size);
            machine.split(slices, static_cast<double>(slices * (inner + 40)) / 4, [&](Range range, int) {
              for (int64_t i = range.begin; i < range.end; ++i) {
                const int64_t source = i / count * size + indices[i % count];
                std::memcpy(frame.at<std::byte>(2) + i * inner * width, frame.at<std::byte>(0) + source * inner * width,
                            inner * width);
              }
            });
          }};
}

void lower_take(Lowering& lowering, NodeId id, const Node& node) {
  const Sizes order = lowering.order_of(lowering.view(node.operands[0]));
  lowering.emit(id, {lowering.dense(node.operands[0], order), lowering.dense(node.operands[1], {0})},
                {lowering.allocate(node.type, order)},
                [axis = node.attributes.integer("axis")](const Site& site) { return bind_take(axis, site); });
}

Launch bind_put(int64_t axis, bool accumulates, const Site& site) {
  const int64_t size = site[0].shape[axis];
  const int64_t count = site[1].size();
  const int64_t inner = site[3].strides[axis];
  const int64_t blocks = site[3].size() / (size * inner);

  return {"put_slices",
          [=, whole = copy_between(site[0], site[3].strides, site), machine = site.machine()](const Frame& frame) {
            const int64_t* indices = checked_indices(frame, count, size);
            if (frame.arrays[0] != frame.arrays[3]) whole.run(frame.arrays[0], frame.arrays[3]);
            // An index may repeat, so the slices of one block go in order.
            machine.split(blocks, static_cast<double>(blocks * count * (inner + 40)) / 4, [&](Range range, int) {
              for (int64_t i = range.begin * count; i < range.end * count; ++i) {
                const float* from = frame.at(2) + i * inner;
                float* to = frame.at(3) + (i / count * size + indices[i % count]) * inner;
                accumulates ? machine.micro->finish_row(to, inner, {.addend = from})
                            : void(std::copy_n(from, inner, to));
              }
            });
          }};
}

void lower_put(Lowering& lowering, NodeId id, const Node& node) {
  const View x = lowering.view(node.operands[0]);
  const Sizes order = lowering.order_of(is_uniform(x) ? lowering.view(node.operands[2]) : x);
  lowering.emit(id, {x, lowering.dense(node.operands[1], {0}), lowering.dense(node.operands[2], order)},
                {lowering.allocate(node.type, order)},
                [axis = node.attributes.integer("axis"), accumulates = node.attributes.flag("accumulate")](
                    const Site& site) { return bind_put(axis, accumulates, site); },
                {0});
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

bool lower_movement(Lowering& lowering, NodeId id) {
  const Node& node = lowering.graph()[id];
  switch (node.op) {
    case Op::Concat: lower_concat(lowering, id, node); return true;
    case Op::Pad: lower_pad(lowering, id, node); return true;
    case Op::UpdateSlice: lower_update_slice(lowering, id, node); return true;
    case Op::Take: lower_take(lowering, id, node); return true;
    case Op::Put:
      if (node.type.dtype == DType::Float32) lower_put(lowering, id, node);
      return node.type.dtype == DType::Float32;
    case Op::Random: lower_random(lowering, id, node); return true;
    default: return false;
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
